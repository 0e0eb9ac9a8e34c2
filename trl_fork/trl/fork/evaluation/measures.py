"""Run a model on answers, on pairs or on prompts. Each function returns columns, with a value for each row."""

from dataclasses import replace
from typing import Any

from ..data.example import Example
from ..data.layouts.turns import text_of
from ..data.media.scanning import naming_row
from ..data.task import Task
from ..tokens.render import Encoded, Renderer
from ..tokens.screen import encode_rows
from .calling import RewardFunction
from .candidate import Candidate
from .decoding import Answer
from .questions import Question, build_questions
from .rewarding import rewards_of
from .rows import EvalRows


Measures = dict[str, list[Any]]


def _encoded(rows: EvalRows, renderer: Renderer, task: Task, text_field: str = "text") -> list[Encoded]:
    result = []
    for number, row in zip(rows.numbers, rows.read, strict=True):
        with naming_row(number, "eval"):
            result += encode_rows([row], renderer, task, text_field)
    return result


def on_pairs(candidate: Candidate, rows: EvalRows) -> Measures:
    if candidate.is_reward_model:
        pairs = candidate.rewards(_encoded(rows, candidate.renderer, Task.REWARD))
    else:
        logps = candidate.log_probs(_encoded(rows, candidate.renderer, Task.DPO))
        pairs = [[logp for logp, _ in row] for row in logps]
    return {"chosen_score": [pair[0] for pair in pairs], "rejected_score": [pair[1] for pair in pairs]}


def _answer_bytes(example: Example) -> int:
    """The size of the text that is scored, which is the same under any tokenizer."""
    answer = example.answers[0]
    texts = [text_of(turn) for turn in answer if turn["role"] == "assistant"] if example.is_chat else [answer]
    return len("".join(texts).encode())


def losses(candidate: Candidate, rows: EvalRows) -> Measures:
    renderer = replace(candidate.renderer, assistant_only=True)
    encoded = _encoded(rows, renderer, Task.SFT, candidate.args.dataset_text_field)
    totals = [row[0] for row in candidate.log_probs(encoded)]
    return {
        "loss": [-logp / count if count else None for logp, count in totals],
        "tokens": [count for _, count in totals],
        "bytes": [_answer_bytes(row.example) for row in encoded],
    }


def questions_of(candidate: Candidate, rows: EvalRows) -> list[Question]:
    has_answers = rows.task is Task.SFT
    read = [{key: value for key, value in row.items() if has_answers or key != "completion"} for row in rows.read]
    return build_questions(read, "eval", candidate.renderer, rows.task, has_answers, None)


def _generations(questions: list[Question], answers: list[Answer]) -> Measures:
    measures: Measures = {
        "prompt": [question.prompt.text for question in questions],
        "prediction": [answer.text for answer in answers],
        "never_stopped": [float(answer.hit_limit) for answer in answers],
        "length": [float(len(answer.ids)) for answer in answers],
    }
    if any(answer.reasoning for answer in answers):
        measures["reasoning"] = [answer.reasoning for answer in answers]
    return measures


def on_answers(candidate: Candidate, rows: EvalRows, with_loss: bool) -> Measures:
    if all(row.get("prompt") is None and row.get("messages") is None for row in rows.read):
        return losses(candidate, rows)  # running text has no prompt
    questions = questions_of(candidate, rows)
    measures = losses(candidate, rows) if with_loss else {}
    measures |= _generations(questions, candidate.answers(questions))
    return measures | {"reference": [question.reference for question in questions]}


def on_prompts(
    candidate: Candidate, rows: EvalRows, functions: list[RewardFunction], reward_model: Candidate | None
) -> Measures:
    questions = questions_of(candidate, rows)
    answers = candidate.answers(questions)
    rewards = rewards_of(rows, questions, answers, candidate.renderer, functions, reward_model)
    return _generations(questions, answers) | rewards
