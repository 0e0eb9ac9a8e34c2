"""Say what a training command is about to train, and what came of it."""

import json
import os
import re
import shlex
import sys
from dataclasses import fields
from types import TracebackType
from typing import Any

from accelerate.utils import is_peft_model
from transformers import Trainer

from trl.scripts.utils import DatasetMixtureConfig

from ..checkpoints.launch import COMMAND
from ..common.escaping import error_text, escape
from ..common.findings import Finding, LabelCheckError
from .data_options import FileScriptArguments
from .file_arguments import warn_of_other_draw


# The ends of the names of the metrics that people decide by. A generation metric may have any name.
_SHOWN = ("loss", "accuracy", "accuracies", "margin", "margins", "reward", "scores", "kl", "limit_share")


def _sizes(model: Any) -> tuple[int, int]:
    """The numbers of trainable parameters and of all, also of a model that is quantized or sharded."""
    if is_peft_model(model):
        return model.get_nb_trainable_parameters()
    sizes = [(getattr(weight, "ds_numel", weight.numel()), weight.requires_grad) for weight in model.parameters()]
    return sum(size for size, is_trained in sizes if is_trained), sum(size for size, _ in sizes)


def _report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, LabelCheckError):
        sys.stderr.write(error_text(error))
    else:
        sys.__excepthook__(kind, error, traceback)


def announce(trainer: Trainer) -> None:
    sys.excepthook = _report
    trainer._trl_is_command = True
    trainable, total = _sizes(getattr(trainer, "policy_model", trainer.model))
    trainer.accelerator.print(f"Training {trainable:,} of {total:,} parameters ({trainable / total:.2%}).", flush=True)


def _metric_lines(trainer: Trainer) -> list[str]:
    asked = [name.rpartition(".")[2] for name in getattr(trainer.args, "generation_metrics", None) or ()]
    values: dict[str, dict[int, float]] = {}
    for entry in trainer.state.log_history:
        for name in (name for name in entry if name.startswith("eval_") and name.endswith((*_SHOWN, *asked))):
            values.setdefault(name, {})[entry["step"]] = entry[name]
    if not values:
        return ["Nothing was evaluated. To hold out some rows for that, add --test_split_size."]
    width = max(map(len, values))
    lines = ["Held-out metrics, at the first and the last evaluation:"]
    for name, by_step in values.items():
        ends = [f"{by_step[step]:.4g} at step {step}" for step in sorted({min(by_step), max(by_step)})]
        lines.append(f"  {name:{width}}  {', '.join(ends)}")
    return lines


def _findings_line(trainer: Trainer, of_loading: list[Finding]) -> str:
    if trainer.args.check_dataset_labels is False:
        return "The checks were turned off."
    of_rows = [item for findings in trainer._trl_row_findings() for item in findings.items]
    findings = [*of_loading, *of_rows, *trainer.run_findings]
    codes = dict.fromkeys(
        item.code for item in findings if item.code not in (trainer.args.accept_label_findings or ())
    )
    return f"Findings, which the warnings above explain: {', '.join(codes)}." if codes else "No findings."


def _data_flags(script_args: FileScriptArguments, args: Any, mixture: DatasetMixtureConfig) -> dict[str, Any]:
    """The options that give `trl evaluate` the rows that this run evaluated on."""
    flags = {
        item.name: getattr(script_args, item.name, item.default)
        for item in fields(FileScriptArguments)
        if getattr(script_args, item.name, item.default) != item.default and item.name != "ignore_bias_buffers"
    }
    words = shlex.split(os.environ[COMMAND]) if COMMAND in os.environ else sys.argv
    if mixture.datasets and "--config" in words:
        flags["config"] = words[words.index("--config") + 1]
    elif mixture.datasets:
        flags["dataset_name"] = [entry.path for entry in mixture.datasets]
    seed = args.seed if args.data_seed is None else args.data_seed
    text_field = getattr(args, "dataset_text_field", "text")
    flags |= {
        "dataset_columns": args.dataset_columns,
        "chat_template_path": getattr(args, "chat_template_path", None),
        "skip_bad_rows": args.skip_bad_rows or None,
        "accept_label_findings": args.accept_label_findings,
        "dataset_text_field": text_field if text_field != "text" else None,
    }
    size = mixture.test_split_size
    return flags | {
        "test_split_size": int(size) if size and size >= 1 else size,
        "data_seed": seed if seed != 42 else None,
    }


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"--{name}", json.dumps(value, ensure_ascii=False)]
    values = value if isinstance(value, list) else [] if value is True else [value]
    return [f"--{name}", *map(str, values)]


def _comparison(
    trainer: Trainer, script_args: FileScriptArguments, start: str, mixture: DatasetMixtureConfig
) -> list[str]:
    args = trainer.args
    flags: dict[str, Any] = {"model_name_or_path": args.output_dir, "baseline": start}
    if trainer._name == "Reward":  # it started with no head, so there is nothing to compare with
        del flags["baseline"]
    flags |= _data_flags(script_args, args, mixture)
    flags["reward_funcs"] = getattr(script_args, "reward_funcs", None)
    flags["reward_model_path"] = getattr(
        script_args, "reward_model_name_or_path", getattr(args, "reward_model_path", None)
    )
    if length := getattr(args, "max_completion_length", getattr(args, "response_length", None)):
        flags["generation_kwargs"] = {"max_new_tokens": length}
    elif getattr(args, "predict_with_generate", False):
        flags |= {"generation_kwargs": args.generation_kwargs, "generation_metrics": list(args.generation_metrics)}
    flags["output_dir"] = os.path.join(args.output_dir, "scores")
    words = [word for name, value in flags.items() if value is not None for word in _words(name, value)]
    purpose = "To compare it with its start" if "baseline" in flags else "To score it"
    rows = "" if trainer.eval_dataset is not None else " (on rows that it was not trained on, if you have any)"
    return [f"{purpose}{rows}:", f"  {shlex.join(['trl', 'evaluate', *words])}"]


def sum_up(trainer: Trainer, script_args: FileScriptArguments, start: str, mixture: DatasetMixtureConfig) -> None:
    """`start` is the model that the run began with."""
    if os.path.exists(os.path.join(start, "training_args.bin")):
        warn_of_other_draw(start, script_args, mixture)
    findings = _findings_line(trainer, vars(script_args).get("findings", []))
    lines = ["", *_metric_lines(trainer), findings, *_comparison(trainer, script_args, start, mixture)]
    # The command must work as it is printed, so a system prompt keeps its line breaks and tabs
    trainer.accelerator.print(re.sub(r"[^\n\t]+", lambda text: escape(text[0]), "\n".join(lines)))
