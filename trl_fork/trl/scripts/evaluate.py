"""`trl evaluate`: score a saved model or adapter on a file of answers, pairs or prompts."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..data_files import load_data_file
from ..data_files.columns import Columns
from ..data_files.loader import paths_of
from ..escaping import escape
from ..evaluation import measures
from ..evaluation.candidate import Candidate, is_reward_model
from ..evaluation.measures import Result
from ..evaluation.scores import difference
from ..generation_eval.metrics import resolve_metrics
from ..media import Row, undecoded
from ..mixing.sources import layout_of
from ..rows import Reader, Task
from ..trainer.sft_config import SFTConfig
from .functions import load_reward_function


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trl evaluate", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model_name_or_path", required=True, help="A model, an adapter or a reward model.")
    add("--dataset_name", required=True, help="A file, or a pattern.")
    add("--output_dir", required=True, help="Gets metrics.json, and rows.jsonl with a line for each row.")
    add("--baseline", help="Another model to compare with.")
    add("--reward_funcs", nargs="+", default=[], help="As in `trl grpo`. The file is then read as prompts.")
    add("--reward_model_path", help="A reward model to score generations with. The file is then read as prompts.")
    add("--generation_metrics", nargs="+", help="As in `trl sft`. By default exact_match.")
    add("--generation_kwargs", type=json.loads, help="As in `trl sft`. By default greedy, with 256 new tokens.")
    add("--dataset_columns", type=json.loads, help="As in `trl sft`.")
    add("--dataset_encoding", help="As in `trl sft`.")
    add("--max_samples", type=int, help="Take only the first rows.")
    add("--per_device_eval_batch_size", type=int, default=8)
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    add("--dtype", choices=dtypes, help="By default the saved one on a GPU, and float32 on a CPU.")
    add("--trust_remote_code", action="store_true", help="Run a model's own code.")
    return parser


def _rows(options: argparse.Namespace) -> tuple[Task, list[Row]]:
    name, encoding, columns = options.dataset_name, options.dataset_encoding, options.dataset_columns
    tasks = [Task.GRPO] if options.reward_funcs or options.reward_model_path else [Task.DPO, Task.SFT, Task.GRPO]
    fitting = (
        task
        for path in paths_of(name)[:1]
        for task in tasks
        if layout_of(path, Columns(Reader(task, columns)), encoding)
    )
    task = next(fitting, tasks[len(tasks) // 2])
    dataset = load_data_file(name, task, encoding=encoding, columns=columns)
    if task is Task.SFT and (chat := dataset[0].get("messages")) and all(turn["role"] != "assistant" for turn in chat):
        task = Task.GRPO
    if options.max_samples is not None:
        dataset = dataset.take(min(options.max_samples, len(dataset)))
    reading = Reader(task, columns, joins_text=True)(undecoded(dataset), "eval")
    if not reading.has_text:
        raise ValueError(f"{name} holds tokens, which belong to one tokenizer. Give the text.")
    return task, list(reading.announced())


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_rows(path: Path, result: Result, count: int) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for row in range(count):
            record: dict[str, Any] = {"row": row} | {name: values[row] for name, values in result.details.items()}
            record |= {
                name: float(score.values[row]) if score.weights[row] else None for name, score in result.scores.items()
            }
            file.write(escape(json.dumps(_finite(record), ensure_ascii=False), as_json=True) + "\n")


def _table(summary: dict[str, Any]) -> str:
    lines = [["metric", "model", *(["baseline", "difference", "95% interval"] if "baseline" in summary else [])]]
    for name, value in summary["metrics"].items():
        lines.append([escape(name), f"{value:.3f}"])
        if gap := summary.get("difference", {}).get(name):
            interval = f"{gap['low']:+.3f} to {gap['high']:+.3f}"
            lines[-1] += [f"{summary['baseline']['metrics'][name]:.3f}", f"{gap['value']:+.3f}", interval]
            lines[-1] += [] if gap["low"] > 0 or gap["high"] < 0 else ["(may be noise)"]
    width = max(len(line[0]) for line in lines)
    return "\n".join("  ".join([line[0].ljust(width), *(cell.rjust(10) for cell in line[1:])]) for line in lines)


def evaluate(options: argparse.Namespace) -> dict[str, Any]:
    if min(options.per_device_eval_batch_size, 1 if options.max_samples is None else options.max_samples) < 1:
        raise ValueError("--max_samples and --per_device_eval_batch_size must be at least 1.")
    task, rows = _rows(options)
    paths = [path for path in (options.model_name_or_path, options.baseline) if path is not None]
    if [path for path in paths if is_reward_model(path)] and task is not Task.DPO:
        raise ValueError("A reward model is evaluated on pairs. To score generations, give it as --reward_model_path.")
    if options.reward_model_path and not is_reward_model(options.reward_model_path):
        raise ValueError(f"{options.reward_model_path} is not a reward model. Give the output of `trl reward`.")
    functions = list(map(load_reward_function, options.reward_funcs))
    metrics = resolve_metrics(options.generation_metrics)
    folder = Path(options.output_dir)
    folder.mkdir(parents=True, exist_ok=True)

    names = ("output_dir", "generation_kwargs", "per_device_eval_batch_size", "trust_remote_code")
    args = SFTConfig(
        bf16=False, report_to="none", disable_tqdm=False, **{name: getattr(options, name) for name in names}
    )
    load = partial(Candidate, args=args, dtype=options.dtype or ("auto" if torch.cuda.is_available() else "float32"))
    reward_model = load(options.reward_model_path) if options.reward_model_path else None
    measure: dict[Task, Callable[..., Result]] = {
        Task.DPO: measures.on_pairs,
        Task.SFT: partial(measures.on_answers, metrics=metrics),
        Task.GRPO: partial(measures.on_prompts, functions=functions, reward_model=reward_model),
    }
    results = [measure[task](load(path), rows) for path in paths]

    means = [{name: score.mean() for name, score in result.scores.items()} for result in results]
    summary = {"model": paths[0], "dataset": options.dataset_name, "rows": len(rows), "metrics": means[0]}
    if options.baseline is not None:
        summary["baseline"] = {"model": paths[1], "metrics": means[1]}
        summary["difference"] = {
            name: difference(results[0].scores[name], results[1].scores[name]) for name in means[0]
        }
    for name, result in zip(("rows.jsonl", "baseline_rows.jsonl"), results, strict=False):
        _write_rows(folder / name, result, len(rows))
    (folder / "metrics.json").write_text(json.dumps(_finite(summary), indent=2) + "\n", encoding="utf-8")
    return summary


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    try:
        summary = evaluate(options)
    except (ImportError, OSError, ValueError) as error:
        sys.stderr.write("\n".join(map(escape, f"error: {error}".splitlines())) + "\n")
        return 1
    sys.stdout.write(f"{summary['rows']:,} rows\n{_table(summary)}\n")
    return 0
