"""Score a model on answers, on pairs or on prompts."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ..generation_eval.decoding import Answer
from ..generation_eval.metrics import Metric
from ..generation_eval.questions import Question, build_questions
from ..media import Row, naming_row
from ..rows import Example, Renderer, Task
from ..rows.render import Encoded
from ..rows.screen import encode_rows
from ..trainer.utils import get_callable_name
from .candidate import Candidate
from .scores import Score


@dataclass
class Result:
    """Each of `scores` and of `details` has a value for each row."""

    scores: dict[str, Score] = field(default_factory=dict)
    details: dict[str, list[Any]] = field(default_factory=dict)


def _encoded(rows: list[Row], renderer: Renderer, task: Task) -> list[Encoded]:
    result = []
    for index, row in enumerate(rows):
        with naming_row(index, "eval"):
            result += encode_rows([row], renderer, task)
    return result


def on_pairs(candidate: Candidate, rows: list[Row]) -> Result:
    if candidate.is_reward_model:
        pairs = candidate.rewards(_encoded(rows, candidate.renderer, Task.REWARD))
    else:
        logps = candidate.log_probs(_encoded(rows, candidate.renderer, Task.DPO))
        pairs = [[logp for logp, _ in row] for row in logps]
    chosen, rejected = map(list, zip(*pairs, strict=True))
    accuracy = Score.of([float(first > second) for first, second in pairs])
    return Result({"accuracy": accuracy}, {"chosen_score": chosen, "rejected_score": rejected})


def _generate(
    candidate: Candidate, rows: list[Row], task: Task, result: Result
) -> tuple[list[Question], list[Answer]]:
    questions = build_questions(rows, "eval", candidate.renderer, task, task is Task.SFT, None)
    answers = candidate.answers(questions)
    result.scores["never_stopped"] = Score.of([float(answer.hit_limit) for answer in answers])
    result.scores["length"] = Score.of([float(len(answer.ids)) for answer in answers])
    result.details["prompt"] = [question.prompt.text for question in questions]
    result.details["prediction"] = [answer.text for answer in answers]
    if any(answer.reasoning for answer in answers):
        result.details["reasoning"] = [answer.reasoning for answer in answers]
    return questions, answers


def on_answers(candidate: Candidate, rows: list[Row], metrics: list[Metric]) -> Result:
    renderer = replace(candidate.renderer, assistant_only=True)
    totals = [row[0] for row in candidate.log_probs(_encoded(rows, renderer, Task.SFT))]
    loss = Score.of([-logp / count if count else None for logp, count in totals], [count for _, count in totals])
    result = Result({"loss": loss})
    if not {"prompt", "messages"} & rows[0].keys():  # running text has no prompt
        return result
    questions, answers = _generate(candidate, rows, Task.SFT, result)
    result.details["reference"] = [question.reference for question in questions]
    for metric in metrics:
        scores = [
            metric.score(
                [answer.text], [str(question.reference)], {key: [value] for key, value in question.columns.items()}
            )
            for question, answer in zip(questions, answers, strict=True)
        ]
        result.scores |= {name: Score.of([score[name] for score in scores]) for name in scores[0]}
    return result


def on_prompts(
    candidate: Candidate, rows: list[Row], functions: list[Callable[..., Any]], reward_model: Candidate | None
) -> Result:
    result, prompts = Result(), [{key: value for key, value in row.items() if key != "completion"} for row in rows]
    _, answers = _generate(candidate, list(prompts), Task.GRPO, result)
    texts = candidate.renderer.tokenizer.batch_decode([answer.ids for answer in answers], skip_special_tokens=True)
    is_chat = isinstance(rows[0]["prompt"], list)
    completions = [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]
    arguments = {name: [row[name] for row in rows] for name in rows[0] if name not in ("prompt", "completion")}
    arguments |= {"prompts": [row["prompt"] for row in rows], "completions": completions}
    arguments |= {"completion_ids": [answer.ids for answer in answers]}
    examples = [Example.from_text(row, Task.GRPO) for row in prompts]
    headers = [candidate.renderer.header(item.template_kwargs) if is_chat else item.prompt for item in examples]
    arguments |= {"prompt_endings": [text[-100:] for text in headers]}
    unused = {"trainer_state": None, "log_extra": lambda *_: None, "log_metric": lambda *_: None}
    for function in functions:
        rewards = function(**arguments, **unused)
        rewards = asyncio.run(rewards) if inspect.iscoroutine(rewards) else rewards
        if not hasattr(rewards, "__len__") or len(rewards) != len(rows):
            raise ValueError(f"`{get_callable_name(function)}` must return one number, or `None`, for each row.")
        result.scores[f"reward/{get_callable_name(function)}"] = Score.of(list(rewards))
    if reward_model is not None:
        examples = [Example.from_row(row, reward_model.renderer.processing_class, Task.GRPO) for row in prompts]
        whole = [replace(example, answers=[answer]) for example, answer in zip(examples, completions, strict=True)]
        scores = reward_model.rewards(reward_model.renderer.encode([example.without_prompt() for example in whole]))
        result.scores["reward/model"] = Score.of([score for (score,) in scores])
    return result
