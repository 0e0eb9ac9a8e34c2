"""`trl generate`: write a model's predictions, or its best samples as the next stage's data."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from trl.scripts.utils import DatasetMixtureConfig

from ..common.escaping import escape
from ..common.isolation import stop_token_ids
from ..common.options import option
from ..data.dataset import Row
from ..data.layouts.known import REFERENCE
from ..data.task import Task
from ..evaluation.candidate import Candidate, is_reward_model
from ..evaluation.decoding import Answer
from ..evaluation.keeping import Sample, best, training_row, worst
from ..evaluation.measures import Measures, by_window, rewards_of
from ..evaluation.metrics import scored_text
from ..evaluation.output import Record, apart_from, write_csv, write_jsonl
from ..evaluation.questions import Question, QuestionBuilder
from ..evaluation.rows import EvalRows, given
from .inference import InferenceArguments, Job, run_command


@dataclass
class GenerateArguments(InferenceArguments):
    output_file: str | None = option(None, "A .jsonl or .csv file.")
    overwrite: bool = option(False, "Replace --output_file if it exists.")
    num_generations: int = option(1, "The number of answers to each prompt. More than one are sampled.")
    keep: str = option(
        "all",
        "`best` writes each prompt's best answer for `trl sft`, and `pairs` its best against its worst for `trl dpo`.",
        choices=["all", "best", "pairs"],
    )
    chosen: str = option(
        "best", "With --keep pairs, `answer` prefers the row's own answer to a sample.", choices=["best", "answer"]
    )
    min_reward: float | None = option(None, "With --keep, leave out the prompts whose best reward is below this.")


def _output_file(options: GenerateArguments) -> Path:
    path = Path(options.output_file or "")
    if path.suffix.lower() not in (".jsonl", ".csv"):
        raise ValueError("Give --output_file, a name that ends in .jsonl or .csv.")
    if options.chosen == "answer" and options.keep != "pairs":
        raise ValueError("--chosen answer needs --keep pairs.")
    if options.num_generations < (2 if (options.keep, options.chosen) == ("pairs", "best") else 1):
        raise ValueError("--num_generations must be at least 1, and with --keep pairs at least 2.")
    if options.keep != "all" and not (options.reward_funcs or options.reward_model_path):
        raise ValueError(f"--keep {options.keep} needs scores. Give --reward_funcs or --reward_model_path.")
    if options.keep == "all" and options.min_reward is not None:
        raise ValueError("--min_reward needs --keep best or --keep pairs.")
    return path


def _sampling(kwargs: dict[str, Any], count: int) -> dict[str, Any]:
    """Several answers, or a setting of sampling, turn sampling on: from the model's whole distribution by default."""
    if count > 1 and kwargs.get("do_sample") is False:
        raise ValueError(
            "Without `do_sample`, all --num_generations answers would be the same. Leave one of them out."
        )
    is_sampled = kwargs.get("do_sample", count > 1 or bool(kwargs.keys() & {"temperature", "top_p", "top_k", "min_p"}))
    return {"do_sample": True, "top_k": 0} | kwargs if is_sampled else kwargs


def _total(rewards: Measures, at: int, count: int) -> float | None:
    """The sum of an answer's rewards. It has none if a reward left it unscored, but scored others of its `count`."""
    group = slice(at - at % count, at - at % count + count)
    own = [values[at] for values in rewards.values() if any(value is not None for value in values[group])]
    return sum(own) if own and None not in own and math.isfinite(sum(own)) else None


def _own_answer(candidate: Candidate, row: Row, question: Question) -> Answer:
    """A row's own answer, as the model would write it."""
    example, turn = question.encoded.example, json.loads(row[REFERENCE])
    completion = [{"role": "assistant"} | turn] if example.is_chat else turn["content"]
    encoded = candidate.renderer(replace(example, answers=[completion]))
    ids = encoded.sequences[0].ids[encoded.prompt_length :]
    stops = stop_token_ids(candidate.model, candidate.renderer.tokenizer)
    length = next((at + 1 for at, token in enumerate(ids) if token in stops), None)
    return Answer(ids[:length], scored_text(turn), completion)


def _sample(job: Job, candidate: Candidate, reward_model: Candidate | None, rows: list[Row]) -> Measures:
    """Return columns with a value for each answer."""
    options: Any = job.options
    count = options.num_generations
    questions = QuestionBuilder(candidate.renderer, Task.GRPO, needs_reference=False).of_rows(rows, "input")
    answers = candidate.answers(questions, count)
    rewards = rewards_of(rows, questions, answers, candidate.renderer, job.functions, reward_model)
    columns: Measures = {"prediction": [answer.text for answer in answers]}
    columns["reasoning"] = [answer.reasoning for answer in answers]
    columns |= {"sample": [at % count for at in range(len(answers))]} if count > 1 else {}
    columns |= {"reward": [_total(rewards, at, count) for at in range(len(answers))]} if rewards else {}
    columns |= rewards if len(rewards) > 1 else {}
    if options.keep != "all":
        columns["completion"] = [answer.completion for answer in answers]
    if options.chosen == "answer":
        own = list(map(partial(_own_answer, candidate), rows, questions))
        rewards = rewards_of(rows, questions, own, candidate.renderer, job.functions, reward_model)
        columns["own"] = [(answer.completion, _total(rewards, at, 1), False) for at, answer in enumerate(own)]
    return columns | {"is_cut": [answer.hit_limit for answer in answers]}


def _predictions(rows: EvalRows, columns: Measures, count: int) -> Iterator[Record]:
    for number, row in enumerate(rows):
        for at in range(number * count, (number + 1) * count):
            added = {name: values[at] for name, values in columns.items() if name != "is_cut"}
            yield apart_from(added, given(row)) | added


def _choices(columns: Measures, options: GenerateArguments) -> tuple[list[dict[str, Sample]], list[str]]:
    """Return what is kept of each prompt's samples, and a line for each reason why a prompt may teach little."""
    choices: list[dict[str, Sample]] = []
    count, unusable, low, tied = options.num_generations, 0, 0, 0
    for start in range(0, len(columns["reward"]), count):
        usable = (at for at in range(start, start + count) if columns["prediction"][at].strip())
        samples = [Sample(*(columns[name][at] for name in ("completion", "reward", "is_cut"))) for at in usable]
        samples = [sample for sample in samples if sample.reward is not None]
        own = [Sample(*columns["own"][start // count])] if "own" in columns else []
        samples += [sample for sample in own if sample.reward is not None]
        winner = best([sample for sample in samples if sample in own or not own])
        choices.append({})
        if winner is None:
            unusable += 1
        elif options.min_reward is not None and winner.reward < options.min_reward:
            low += 1
        else:
            loser = worst(samples)
            tied += winner.reward == loser.reward and len(samples) > 1
            pair = {"chosen": winner, "rejected": loser} if winner.reward > loser.reward else {}
            choices[-1] = {"completion": winner} if options.keep == "best" else pair
    fate = "are left out" if options.keep == "pairs" else "are kept, however low their reward (see --min_reward)"
    reasons = {
        f"have samples that all tie, and {fate}": tied,
        "have only samples that are cut off, empty or unscored, and are left out": unusable,
        "stay below --min_reward, and are left out": low,
    }
    return choices, [f"{some:,} of {len(choices):,} prompts {reason}." for reason, some in reasons.items() if some]


def _kept(rows: EvalRows, choices: list[dict[str, Sample]]) -> Iterator[Record]:
    return (training_row(row, **choice) for row, choice in zip(rows, choices, strict=True) if choice)


def generate(options: GenerateArguments, mixture: DatasetMixtureConfig) -> str:
    path = _output_file(options)
    is_csv = path.suffix.lower() == ".csv"
    job = Job(options, mixture, path.parent, f".{path.name}.progress")
    job.refuse_to_replace([path], "--output_file", options.overwrite)
    job.serving.generation_kwargs = _sampling(job.serving.generation_kwargs, options.num_generations)
    rows = job.rows(Task.GRPO, held_out=False)
    if options.keep != "all" and is_csv and isinstance(next(iter(rows))["prompt"], str):
        raise ValueError("A CSV file guards text that starts like a formula, which would be trained. Write .jsonl.")
    if is_reward_model(str(options.model_name_or_path)):
        raise ValueError("A reward model cannot generate. To score with it, give it as --reward_model_path.")

    candidate = job.load(str(options.model_name_or_path), rows)
    columns = by_window(rows, partial(_sample, job, candidate, job.reward_model(rows)))
    if not job.is_main:
        return ""
    count = len(columns["prediction"])
    lines = [f"Generated {count:,} answers to {len(rows):,} prompts."]
    if cut := sum(columns["is_cut"]):
        lines.append(f"{cut:,} of them were cut off. Raise `max_new_tokens` in --generation_kwargs to let them end.")
    if totals := [total for total in columns.get("reward", ()) if total is not None]:
        lines.append(f"The mean reward of the {len(totals):,} that have one is {fmean(totals):.3f}.")
    records = partial(_predictions, rows, columns, options.num_generations)
    if options.keep != "all":
        choices, notes = _choices(columns, options)
        records, count, lines = partial(_kept, rows, choices), sum(map(bool, choices)), lines + notes
    if not count:
        raise ValueError("\n".join(["No row is left to write.", *lines, "Sample more, or at a higher `temperature`."]))
    job.refuse_to_replace([path], "--output_file", options.overwrite)  # another run may have ended since
    if is_csv:
        write_csv(path, records)
    else:
        write_jsonl(path, records())
    job.journal.discard()
    return "\n".join([*lines, escape(f"Wrote {count:,} rows to {path}.")])


def main(argv: list[str]) -> int:
    return run_command("generate", GenerateArguments, generate, argv)
