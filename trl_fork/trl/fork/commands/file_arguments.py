"""Load the rows that a command's options name."""

import os
import re
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from trl.scripts.utils import DatasetMixtureConfig, ScriptArguments

from ..checkpoints.folder import may_have_other_draw
from ..common.escaping import warn
from ..common.findings import SKIPPED_ROWS, Findings, refuse
from ..data.dataset import column_names
from ..data.layouts.known import TEMPLATED, as_passed
from ..data.layouts.reader import Reader
from ..data.layouts.transforms import Transform
from ..data.sources.draw import Draw
from ..data.sources.mixture import joined, mix
from ..data.sources.sources import Entry, Loading
from ..data.task import Task
from ..evaluation.calling import refuse_missing_arguments
from .data_options import FileScriptArguments, entry_of, is_file
from .functions import METRICS, load_function, load_reward_function


_FOR_ANY_SOURCE = ["dataset_transform", "prompt_template", "answer_template", "system_prompt", "reward_funcs"]
_FOR_ANY_SOURCE += ["max_rows", "skip_rows", "stratify_by"]


def _is_local(name: str | None) -> bool:
    return is_file(name) or (name is not None and Path(name).expanduser().is_dir())


def names_files(script_args: ScriptArguments, dataset_args: DatasetMixtureConfig) -> bool:
    """Whether `load_files` loads the data: anything local, a mixture, or a dataset with one of our options."""
    name = script_args.dataset_name
    if dataset_args.datasets or _is_local(name):
        return True
    for option in ("dataset_eval_file", "dataset_encoding", "image_root"):
        if getattr(script_args, option, None):
            raise SystemExit(f"error: --{option} needs --dataset_name to be a local file, and {name!r} is not one.")
    options = [getattr(script_args, option, None) for option in _FOR_ANY_SOURCE] + [dataset_args.test_split_size]
    return bool(name) and any(option is not None for option in options)


def warn_of_other_draw(model: str, script_args: ScriptArguments, mixture: DatasetMixtureConfig) -> None:
    is_drawn = mixture.test_split_size is not None or getattr(script_args, "skip_rows", None) is not None
    if is_drawn and may_have_other_draw(model):
        warn(
            f"If {model} was trained on this dataset by a release before the fifth, it may have been trained on the rows "
            "that are held out or left over here, since those releases drew other rows. Score it on a file of its own."
        )


def _system_prompt(given: str) -> str:
    path = os.path.expanduser(given)
    if os.path.isfile(path):
        try:
            given = Path(path).read_text(encoding="utf-8-sig").strip()
        except UnicodeError:
            raise ValueError(f"--system_prompt {given} is not UTF-8. Save it as that.") from None
    elif re.fullmatch(r"\S+\.(txt|md)", given):
        raise ValueError(f"--system_prompt {given} looks like a file, but there is none in {Path.cwd()}.")
    if not given.strip():
        raise ValueError("--system_prompt is empty. Fill it in, or leave it out.")
    return given


def _entries(script_args: ScriptArguments, mixture: DatasetMixtureConfig) -> list[Entry]:
    if not (mixture.datasets or script_args.dataset_name):
        raise ValueError("There is no dataset. Give --dataset_name, or `datasets` in the --config file.")
    if not mixture.datasets:
        name, split = str(script_args.dataset_name), script_args.dataset_train_split
        return [Entry(name, script_args.dataset_config, split=split)]
    entries = list(map(entry_of, mixture.datasets))
    for entry in entries:
        if isinstance(entry.dataset_transform, str):
            entry.dataset_transform = load_function(entry.dataset_transform, "transform")
    return entries


def _loading(options: FileScriptArguments, args: Any, reader: Reader, mixture: DatasetMixtureConfig) -> Loading:
    texts = {"question": options.prompt_template, "answer": options.answer_template}
    templates = {name: text for name, text in texts.items() if text is not None}
    if templates:
        reader = replace(reader, columns={**(reader.columns or {}), **{name: TEMPLATED[name] for name in templates}})
    function = load_function(options.dataset_transform, "transform") if options.dataset_transform else None
    seed = args.seed if args.data_seed is None else args.data_seed
    return Loading(
        replace(reader, joins_text=True),
        Findings.of(args),
        Draw(seed, options.max_rows, options.skip_rows, mixture.test_split_size, options.stratify_by),
        streaming=options.dataset_streaming or bool(mixture.datasets and mixture.streaming),
        encoding=options.dataset_encoding,
        image_root=Path(options.image_root).expanduser() if options.image_root else None,
        transform=Transform(function, templates),
        converts=not (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset", False),
    )


def fits_task(task: str, script_args: FileScriptArguments, args: Any, mixture: DatasetMixtureConfig) -> bool:
    """Whether the first source has a layout that `task` reads."""
    entry = _entries(script_args, mixture)[0]
    reader = Reader(Task.GRPO, args.dataset_columns, args.dataset_text_field)
    loading = _loading(script_args, args, reader, mixture).for_entry(entry)
    return replace(loading, reader=loading.reader.for_task(Task(task))).fits(entry)


def _eval_entry(options: FileScriptArguments, mixture: DatasetMixtureConfig, evaluates: bool) -> Entry | None:
    """The source of the eval rows, unless they are held out or there are none."""
    if options.dataset_eval_file:
        return Entry(options.dataset_eval_file)
    if not evaluates or mixture.test_split_size is not None:
        return None
    if not mixture.datasets and not is_file(options.dataset_name):
        return replace(_entries(options, mixture)[0], split=options.dataset_test_split)
    if options.dataset_train_split != options.dataset_test_split:
        raise ValueError(
            "--eval_strategy is set, but there is nothing to evaluate on. Add --dataset_eval_file or --test_split_size."
        )
    return None


def _refuse_clashes(options: FileScriptArguments, mixture: DatasetMixtureConfig, entries: list[Entry]) -> None:
    if options.dataset_eval_file and mixture.test_split_size is not None:
        raise ValueError("give --dataset_eval_file or --test_split_size, not both.")
    if mixture.datasets and options.dataset_name:
        raise ValueError("give `datasets` or `dataset_name`, not both.")
    sizes = [mixture.test_split_size, options.max_rows, options.skip_rows, *(entry.max_rows for entry in entries)]
    if options.stratify_by is not None and all(size is None for size in sizes):
        raise ValueError("--stratify_by balances a sample or a held-out split. Add --max_rows or --test_split_size.")


def load_rows(
    script_args: ScriptArguments,
    args: Any,
    task: str,
    mixture: DatasetMixtureConfig,
    name: str = "train",
    keeps_given: bool = False,
) -> tuple[Any, Any]:
    """
    Return the rows to train on and those to evaluate on, if any. Every command gets its data from here.

    `args` gets the text of the system prompt, and `script_args` the `findings`.
    """
    names = {item.name for item in fields(FileScriptArguments)}
    options = FileScriptArguments(**{key: value for key, value in vars(script_args).items() if key in names})
    entries, reward_names = _entries(options, mixture), getattr(script_args, "reward_funcs", None) or ()
    _refuse_clashes(options, mixture, entries)
    args.system_prompt = None if options.system_prompt is None else _system_prompt(options.system_prompt)
    has_references = any(name in METRICS for name in reward_names) or getattr(script_args, "chosen", None) == "answer"
    reader = replace(Reader.of(task, args), has_references=has_references)
    loading = replace(_loading(options, args, reader, mixture), keeps_given=keeps_given)
    mixed = mix(entries, loading, name)
    if mixed.table and os.environ.get("RANK", "0") == "0":
        sys.stderr.write(mixed.table + "\n")
    findings, parts = mixed.findings, list(mixed.held_out.values())
    test = None if not parts else joined(parts) if not mixed.table or task == "ppo" else mixed.held_out
    if entry := _eval_entry(options, mixture, getattr(args, "eval_strategy", "no") != "no"):
        whole = mix([entry], replace(loading, draw=Draw()), "eval")
        findings, test = findings + whole.findings, whole.train
    vars(script_args)["findings"] = findings
    if not hasattr(script_args, "report_json"):  # `trl check-labels` reports them
        refuse(findings)
    for reward in map(load_reward_function, reward_names):
        refuse_missing_arguments(reward, list(as_passed(dict.fromkeys(column_names(mixed.train)))))
    return mixed.train, test


def load_files(
    script_args: ScriptArguments, training_args: Any, task: str, mixture: DatasetMixtureConfig
) -> dict[str, Any]:
    """Return the train and eval datasets under the script's split names, or exit with a message."""
    train, test = script_args.dataset_train_split, script_args.dataset_test_split
    if train == test and (getattr(script_args, "dataset_eval_file", None) or mixture.test_split_size is not None):
        raise SystemExit("error: --dataset_train_split and --dataset_test_split must differ.")
    is_new = training_args.output_dir is not None and not training_args.resume_from_checkpoint
    if is_new and os.environ.get("RANK", "0") == "0":
        Path(training_args.output_dir, SKIPPED_ROWS).unlink(missing_ok=True)  # that of an attempt that saved nothing
    try:
        train_dataset, eval_dataset = load_rows(script_args, training_args, task, mixture)
    except (FileNotFoundError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    return {train: train_dataset} | ({} if eval_dataset is None or test == train else {test: eval_dataset})


def load_splits(
    script_args: FileScriptArguments, args: Any, mixture: DatasetMixtureConfig, task: str
) -> tuple[Any, Any]:
    """Return the train dataset and, if there is evaluation, the eval dataset, from wherever the arguments name."""
    names_files(script_args, mixture)
    splits = load_files(script_args, args, task, mixture)
    test = None if args.eval_strategy == "no" else splits[script_args.dataset_test_split]
    return splits[script_args.dataset_train_split], test
