"""`trl evaluate`: score a saved model or adapter on answers, pairs or prompts."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trl.scripts.utils import DatasetMixtureConfig

from ..common.escaping import table
from ..common.options import option
from ..data.example import digest
from ..data.files.folders import has_only_train
from ..data.files.loader import is_data_file
from ..data.task import Task
from ..evaluation import measures
from ..evaluation.candidate import Candidate, is_reward_model
from ..evaluation.metrics import resolve_metrics
from ..evaluation.output import RESULT_FILES, holds_results, read_results, write_results
from ..evaluation.results import Result, add_scores, compare, summary_of
from ..evaluation.rows import EvalRows, has_answer, refuse_some_answers, without_bad_answers
from ..evaluation.versions import function_version, model_version
from .file_arguments import fits_task
from .inference import InferenceArguments, Job, run_command


@dataclass
class EvaluateArguments(InferenceArguments):
    output_dir: str | None = option(None, "Gets metrics.json, and rows.jsonl with a line for each row.")
    overwrite: bool = option(False, "Replace the scores that are in --output_dir.")
    baseline: str | None = option(None, "Another model to compare with, or the --output_dir of its evaluation.")
    generation_metrics: list[str] | None = option(None, "As in `trl sft`. By default exact_match.")
    skip_loss: bool = option(False, "Only generate, which halves the time.")


def _rows(job: Job) -> EvalRows:
    options = job.options
    if options.dataset_eval_file and not job.mixture.datasets:  # the rows to train on are of no use here
        options.dataset_name, options.dataset_eval_file = options.dataset_eval_file, None
        options.max_rows = options.skip_rows = options.stratify_by = None
    is_split = options.dataset_name and not is_data_file(options.dataset_name) and job.mixture.test_split_size is None
    if is_split and not has_only_train(str(options.dataset_name)):
        options.dataset_train_split = options.dataset_test_split
    if job.functions or options.reward_model_path:
        return job.rows(Task.GRPO, held_out=True)
    fitting = (task for task in (Task.DPO, Task.SFT, Task.GRPO) if fits_task(task, options, options, job.mixture))
    rows = job.rows(next(fitting, Task.SFT), held_out=True)
    is_chat = rows.task is Task.SFT and all(row.get("messages") for row in rows)
    if is_chat or rows.task is Task.GRPO:
        refuse_some_answers(rows)
    if is_chat and not has_answer(next(iter(rows))):
        return job.rows(Task.GRPO, held_out=True)
    return without_bad_answers(rows) if rows.task is Task.SFT else rows


def _conditions(job: Job, rows: EvalRows) -> dict[str, Any]:
    """What saved scores must have in common with these, to be their baseline."""
    options, kwargs = job.options, job.options.generation_kwargs
    rewards = list(filter(None, map(function_version, job.functions)))
    rewards += [model_version(options.reward_model_path)] if options.reward_model_path else []
    return {
        "dataset": options.dataset_name,
        "rows": len(rows),
        "data": rows.digest(options.dataset_text_field),
        "media": rows.media,
        "max_pixels": options.max_pixels,
        "video_fps": options.video_fps,
        "rewards": rewards or None,
        "chat_template": job.serving.chat_template and digest(job.serving.chat_template).hex(),
        "generation_kwargs": kwargs,
        "seed": options.seed if isinstance(kwargs, dict) and kwargs.get("do_sample") else None,
    }


def _measure(job: Job, path: str, rows: EvalRows, reward_model: Candidate | None, with_loss: bool) -> Result:
    candidate = job.load(path, rows)
    steps = [partial(measures.on_prompts, candidate, job.functions, reward_model)]
    if rows.task is Task.DPO:
        steps = [partial(measures.on_pairs, candidate)]
    elif rows.task is Task.SFT:
        has_prompts = any(row.get("prompt") is not None or row.get("messages") is not None for row in rows)
        loss = partial(measures.losses, candidate, job.options.dataset_text_field)
        steps = [loss] if with_loss or not has_prompts else []
        steps += [partial(measures.on_answers, candidate)] if has_prompts else []
    measured = {name: values for step in steps for name, values in measures.by_window(rows, step).items()}
    vocabulary = digest(candidate.renderer.tokenizer.get_vocab()).hex()
    return Result(path, measured, vocabulary, not candidate.is_reward_model)


def _span(ends: dict[str, float], sign: str = "") -> str:
    return "too few rows" if math.isnan(ends["low"]) else f"{ends['low']:{sign}.3f} to {ends['high']:{sign}.3f}"


def _table(summary: dict[str, Any]) -> str:
    compared = ["baseline", "difference", "95% interval"] if "baseline" in summary else []
    lines = [["metric", "model", "95% interval", *compared]]
    for name, value in summary["metrics"].items():
        lines.append([name, f"{value:.3f}", _span(summary["intervals"][name])])
        if gap := summary.get("difference", {}).get(name):
            lines[-1] += [f"{summary['baseline']['metrics'][name]:.3f}", f"{gap['value']:+.3f}", _span(gap, "+")]
            lines[-1] += [] if gap["low"] > 0 or gap["high"] < 0 else ["(may be noise)"]
    return table(lines)


def evaluate(options: EvaluateArguments, mixture: DatasetMixtureConfig) -> str:
    if options.output_dir is None:
        raise ValueError("Give --output_dir, a folder for the scores.")
    folder = Path(options.output_dir)
    job = Job(options, mixture, folder, ".progress")
    outputs = [folder / name for name in RESULT_FILES]
    job.refuse_to_replace(outputs, "--output_dir", options.overwrite)
    if options.baseline and holds_results(options.baseline) and Path(options.baseline).resolve() == folder.resolve():
        raise ValueError(f"This would overwrite the baseline's scores in {folder}. Give another --output_dir.")
    metrics = resolve_metrics(options.generation_metrics)
    rows = _rows(job)
    run = _conditions(job, rows)
    saved = [read_results(path, run) for path in filter(None, [options.baseline]) if holds_results(path)]
    paths = list(filter(None, [options.model_name_or_path, None if saved else options.baseline]))
    if [path for path in paths if is_reward_model(path)] and rows.task is not Task.DPO:
        raise ValueError("A reward model is evaluated on pairs. To score generations, give it as --reward_model_path.")

    reward_model = job.reward_model(rows)
    results = [_measure(job, path, rows, reward_model, not options.skip_loss) for path in paths] + saved
    if not job.is_main:
        return ""
    for result in results:
        add_scores(result, rows, metrics)
    result, baseline = results[0], results[1] if len(results) > 1 else None
    comparison = {}
    if baseline is not None:
        comparison = {"difference": compare(result, baseline, rows), "baseline": summary_of(baseline, rows)}
    summary = summary_of(result, rows) | run | {"vocabulary": result.vocabulary, "is_policy": result.is_policy}
    summary |= comparison
    job.refuse_to_replace(outputs, "--output_dir", options.overwrite)  # another run may have ended since
    write_results(folder, summary, rows, result, baseline)
    job.journal.discard()
    count = rows.conversations[-1] + 1
    turns = f", with {len(rows):,} turns that are scored" if count < len(rows) else ""
    return f"{count:,} rows{turns}\n{_table(summary)}"


def main(argv: list[str]) -> int:
    return run_command("evaluate", EvaluateArguments, evaluate, argv)
