"""`trl generate`: write a model's predictions, or its best samples as the next stage's data."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from trl.scripts.utils import DatasetMixtureConfig

from ..common.escaping import escape
from ..data.task import Task
from ..evaluation.candidate import Candidate, is_reward_model
from ..evaluation.decoding import Answer
from ..evaluation.files import Record, apart_from, write_csv, write_jsonl
from ..evaluation.keeping import Sample, best, training_row, worst
from ..evaluation.measures import questions_of
from ..evaluation.questions import Question
from ..evaluation.responses import ResponseParser
from ..evaluation.rewarding import rewards_of
from ..evaluation.rows import EvalRows
from .inference import InferenceArguments, Job, option, run_command


_WRITERS: dict[str, Any] = {".jsonl": write_jsonl, ".csv": write_csv}

Rewards = dict[str, list[float | None]]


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
    min_reward: float | None = option(None, "With --keep, leave out the prompts whose best reward is below this.")


def _output_file(options: GenerateArguments) -> Path:
    path = Path(options.output_file or "")
    if path.suffix.lower() not in _WRITERS:
        raise ValueError("Give --output_file, a name that ends in .jsonl or .csv.")
    if options.num_generations < (2 if options.keep == "pairs" else 1):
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


def _total(rewards: Rewards, at: int) -> float | None:
    """The sum of an answer's rewards, or `None` if there is none, or no finite one."""
    known = [value for values in rewards.values() if (value := values[at]) is not None]
    return sum(known) if known and math.isfinite(sum(known)) else None


def _predictions(rows: EvalRows, answers: list[Answer], rewards: Rewards) -> list[Record]:
    count = len(answers) // len(rows)
    has_reasoning = any(answer.reasoning for answer in answers)
    records = []
    for at, answer in enumerate(answers):
        added: Record = {"prediction": answer.text}
        added |= {"reasoning": answer.reasoning} if has_reasoning else {}
        added |= {"sample": at % count} if count > 1 else {}
        added |= {"reward": _total(rewards, at)} if rewards else {}
        added |= {name: values[at] for name, values in rewards.items() if len(rewards) > 1}
        records.append(apart_from(added, rows.given[at // count]) | added)
    return records


def _samples(
    candidate: Candidate, questions: list[Question], answers: list[Answer], rewards: Rewards
) -> list[list[Sample]]:
    """Each prompt's samples, but for those that are empty or have no reward."""
    count, parser = len(answers) // len(questions), ResponseParser(candidate.renderer)
    groups: list[list[Sample]] = [[] for _ in questions]
    for at, answer in enumerate(answers):
        question, reward = questions[at // count], _total(rewards, at)
        if reward is None or not answer.text.strip():
            continue
        example = question.encoded.example
        turn = parser.turn(answer.ids, question.prompt.ids, example.template_kwargs.get("tools"))
        turn = turn if answer.reasoning or "tool_calls" in turn else turn | {"content": answer.text}
        groups[at // count].append(Sample([turn] if example.is_chat else turn["content"], reward, answer.hit_limit))
    return groups


def _kept(rows: EvalRows, groups: list[list[Sample]], options: GenerateArguments) -> tuple[list[Record], list[str]]:
    """Return the rows to train on, and a line for each reason why a prompt may teach little or is left out."""
    records, unusable, low, tied = [], 0, 0, 0
    for row, samples in zip(rows.read, groups, strict=True):
        winner = best(samples)
        if winner is None:
            unusable += 1
            continue
        if options.min_reward is not None and winner.reward < options.min_reward:
            low += 1
            continue
        loser = worst(samples)
        tied += winner.reward == loser.reward and options.num_generations > 1
        if options.keep == "best":
            records.append(training_row(row, completion=winner))
        elif winner.reward > loser.reward:
            records.append(training_row(row, chosen=winner, rejected=loser))
    fate = "are left out" if options.keep == "pairs" else "are kept, however low their reward (see --min_reward)"
    reasons = {
        f"have samples that all tie, and {fate}": tied,
        "have only samples that are cut off, empty or unscored, and are left out": unusable,
        "stay below --min_reward, and are left out": low,
    }
    return records, [f"{count:,} of {len(rows):,} prompts {reason}." for reason, count in reasons.items() if count]


def generate(options: GenerateArguments, mixture: DatasetMixtureConfig) -> str:
    path = _output_file(options)
    job = Job(options, mixture, path.parent, f".{path.name}.progress")
    job.refuse_to_replace([path], "--output_file", options.overwrite)
    job.args.generation_kwargs = _sampling(dict(job.args.generation_kwargs or {}), options.num_generations)  # type: ignore[arg-type]
    rows = job.rows(Task.GRPO, held_out=False)
    if options.keep != "all" and path.suffix.lower() == ".csv" and isinstance(rows.read[0]["prompt"], str):
        raise ValueError("A CSV file guards text that starts like a formula, which would be trained. Write .jsonl.")
    if is_reward_model(str(options.model_name_or_path)):
        raise ValueError("A reward model cannot generate. To score with it, give it as --reward_model_path.")

    candidate = job.load(str(options.model_name_or_path), rows)
    questions = questions_of(candidate, rows)
    answers = candidate.answers(questions, options.num_generations)
    reward_model = job.reward_model(rows)
    rewards = rewards_of(rows, questions, answers, candidate.renderer, job.functions, reward_model)
    if not job.args.should_save:
        return ""

    lines = [f"Generated {len(answers):,} answers to {len(rows):,} prompts."]
    if cut := sum(answer.hit_limit for answer in answers):
        lines.append(f"{cut:,} of them were cut off. Raise `max_new_tokens` in --generation_kwargs to let them end.")
    if totals := [total for at in range(len(answers)) if (total := _total(rewards, at)) is not None]:
        lines.append(f"The mean reward of the {len(totals):,} that have one is {fmean(totals):.3f}.")
    if options.keep == "all":
        records = _predictions(rows, answers, rewards)
    else:
        records, notes = _kept(rows, _samples(candidate, questions, answers, rewards), options)
        lines += notes
    if not records:
        raise ValueError("\n".join(["No row is left to write.", *lines, "Sample more, or at a higher `temperature`."]))
    job.refuse_to_replace([path], "--output_file", options.overwrite)  # another run may have ended since
    _WRITERS[path.suffix.lower()](path, records)
    job.journal.discard()
    return "\n".join([*lines, escape(f"Wrote {len(records):,} rows to {path}.")])


def main(argv: list[str]) -> int:
    return run_command("generate", GenerateArguments, generate, argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
