"""Score generated answers with reward functions and a reward model."""

from ..data.example import Example
from ..data.task import Task
from ..tokens.render import Renderer
from .calling import RewardFunction, by_unique_name, call_reward_function, reward_arguments
from .candidate import Candidate
from .decoding import Answer
from .questions import Question
from .rows import EvalRows


REWARD = "reward/"  # before the name of each


def rewards_of(
    rows: EvalRows,
    questions: list[Question],
    answers: list[Answer],
    renderer: Renderer,
    functions: list[RewardFunction],
    reward_model: Candidate | None,
) -> dict[str, list[float | None]]:
    """Return each reward's value for each answer. Every row has the same number of `answers`, one after another."""
    places = [at for at in range(len(rows)) for _ in range(len(answers) // len(rows))]
    columns = [{**rows.given[at], **rows.read[at]} for at in places]
    prompt_ids = [questions[at].prompt.ids for at in places]
    arguments = reward_arguments(renderer.tokenizer, columns, prompt_ids, [answer.ids for answer in answers])
    named = by_unique_name(functions)
    rewards = {REWARD + name: call_reward_function(function, arguments) for name, function in named.items()}
    if reward_model is not None:
        prompts = [Example.from_row(row, reward_model.renderer.processing_class, Task.GRPO) for row in rows.read]
        texts = renderer.tokenizer.batch_decode(arguments["completion_ids"], skip_special_tokens=True)
        whole = [prompts[at].answered(text) for at, text in zip(places, texts, strict=True)]
        rewards[f"{REWARD}model"] = [score for (score,) in reward_model.rewards(reward_model.renderer.encode(whole))]
    return rewards
