"""Score generated answers with reward functions and a reward model."""

from ..data.example import Example
from ..data.layouts.known import as_passed
from ..data.media.rows import Row
from ..data.task import Task
from ..tokens.render import Renderer
from .calling import RewardFunction, by_unique_name, call_reward_function, reward_arguments
from .candidate import Candidate
from .decoding import Answer
from .output import REWARD
from .questions import Question
from .responses import ResponseParser
from .rows import given


def rewards_of(
    rows: list[Row],
    questions: list[Question],
    answers: list[Answer],
    renderer: Renderer,
    functions: list[RewardFunction],
    reward_model: Candidate | None,
) -> dict[str, list[float | None]]:
    """Return each reward's value for each answer. Every row has the same number of `answers`, one after another."""
    places = [at for at in range(len(rows)) for _ in range(len(answers) // len(rows))]
    columns = [given(rows[at]) | as_passed(rows[at]) for at in places]
    prompt_ids = [questions[at].prompt.ids for at in places]
    arguments = reward_arguments(ResponseParser(renderer), columns, prompt_ids, [answer.ids for answer in answers])
    named = by_unique_name(functions)
    rewards = {REWARD + name: call_reward_function(function, arguments) for name, function in named.items()}
    if reward_model is not None:
        prompts = [Example.from_row(row, reward_model.renderer.processing_class, Task.GRPO) for row in rows]
        texts = renderer.tokenizer.batch_decode(arguments["completion_ids"], skip_special_tokens=True)
        whole = [prompts[at].answered(text) for at, text in zip(places, texts, strict=True)]
        scores = reward_model.rewards(reward_model.renderer.encode(whole), [questions[at].origin for at in places])
        rewards[f"{REWARD}model"] = [score for (score,) in scores]
    return rewards
