"""Run a model on answers, on pairs or on prompts. Each function returns columns, with a value for each row."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..common.origins import Origin, naming
from ..data.dataset import Row
from ..data.example import Example
from ..data.layouts.known import TURN, as_passed
from ..data.layouts.turns import text_of
from ..data.task import Task
from ..tokens.encoder import Encoder
from ..tokens.render import Encoded, Renderer
from .calling import REWARD, RewardFunction, by_unique_name, call_reward_function, reward_arguments
from .candidate import Candidate
from .decoding import Answer
from .questions import Question, QuestionBuilder
from .responses import ResponseParser
from .rows import EvalRows, given


Measures = dict[str, list[Any]]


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


def by_window(rows: EvalRows, measure: Callable[[list[Row]], Measures]) -> Measures:
    """Only the measures are held, and not the tokens that they came from."""
    result: Measures = {}
    for window in rows.windows():
        for name, values in measure(window).items():
            result.setdefault(name, []).extend(values)
    if not any(result.get("reasoning", ())):
        result.pop("reasoning", None)
    return result


def _encoded(rows: list[Row], encoder: Encoder) -> tuple[list[Encoded], list[Origin | None]]:
    encoded, origins = [], list(map(Origin.of, rows))
    for row, origin in zip(rows, origins, strict=True):
        with naming(origin):
            encoded += encoder.whole([row])
    return encoded, origins


def on_pairs(candidate: Candidate, rows: list[Row]) -> Measures:
    if candidate.is_reward_model:
        pairs = candidate.rewards(*_encoded(rows, Encoder(Task.REWARD, candidate.renderer)))
    else:
        logps = candidate.log_probs(
            *_encoded(rows, Encoder(Task.DPO, replace(candidate.renderer, assistant_only=None)))
        )
        pairs = [[logp for logp, _ in row] for row in logps]
    return {"chosen_score": [pair[0] for pair in pairs], "rejected_score": [pair[1] for pair in pairs]}


def _answer_bytes(example: Example) -> int:
    """The size of the text that is scored, which is the same under any tokenizer."""
    answer = example.answers[0]
    texts = [text_of(turn) for turn in answer if turn["role"] == "assistant"] if example.is_chat else [answer]
    return len("".join(texts).encode())


def losses(candidate: Candidate, text_field: str, rows: list[Row]) -> Measures:
    """A conversation's loss is in its first row."""
    whole = [row for row in rows if TURN not in row]
    encoded, origins = _encoded(whole, Encoder(Task.SFT, replace(candidate.renderer, assistant_only=True), text_field))
    scored = zip(candidate.log_probs(encoded, origins), encoded, strict=True)
    totals = ((logp, count, _answer_bytes(item.example)) for [(logp, count)], item in scored)
    logps, counts, sizes = zip(*((0.0, 0, 0) if TURN in row else next(totals) for row in rows), strict=True)
    means = [-logp / count if count else None for logp, count in zip(logps, counts, strict=True)]
    return {"loss": means, "tokens": list(counts), "bytes": list(sizes)}


def _generations(questions: list[Question], answers: list[Answer]) -> Measures:
    return {
        "prompt": [question.prompt.text for question in questions],
        "prediction": [answer.text for answer in answers],
        "never_stopped": [float(answer.hit_limit) for answer in answers],
        "length": [float(len(answer.ids)) for answer in answers],
        "reasoning": [answer.reasoning for answer in answers],
    }


def on_answers(candidate: Candidate, rows: list[Row]) -> Measures:
    questions = QuestionBuilder(candidate.renderer, Task.SFT, needs_reference=True).of_rows(rows, "eval")
    measures = _generations(questions, candidate.answers(questions))
    return measures | {"reference": [question.reference for question in questions]}


def on_prompts(
    candidate: Candidate, functions: list[RewardFunction], reward_model: Candidate | None, rows: list[Row]
) -> Measures:
    questions = QuestionBuilder(candidate.renderer, Task.GRPO, needs_reference=False).of_rows(rows, "eval")
    answers = candidate.answers(questions)
    rewards = rewards_of(rows, questions, answers, candidate.renderer, functions, reward_model)
    return _generations(questions, answers) | rewards
