"""The command-line side of training from local files, and from mixtures."""

import json
import os
import sys
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from .functions import load_function
from .utils import ScriptArguments, TrlParser


@dataclass
class FileScriptArguments(ScriptArguments):
    """
    Arguments of the scripts whose `dataset_name` may also be a JSONL, JSON, CSV, TSV, Parquet or XLSX file, or a
    pattern for several.

    Args:
        dataset_eval_file (`str`, *optional*):
            File to evaluate on. Unless `eval_strategy` or `eval_steps` is set, evaluation runs after each epoch.
        dataset_encoding (`str`, *optional*):
            Encoding of the files. If `None`, it is detected.
        dataset_transform (`str`, *optional*):
            A function, as `file.py:function`, that maps a row to one of a known layout, or to `None`.
        skip_bad_rows (`bool`, *optional*, defaults to `False`):
            Whether to train on the rest of a file with bad rows, and list those in `skipped_rows.jsonl`.
    """

    dataset_eval_file: str | None = field(
        default=None,
        metadata={
            "help": "File to evaluate on, beside local files or a mixture. Unless `eval_strategy` or "
            "`eval_steps` is set, evaluation runs after each epoch."
        },
    )
    dataset_encoding: str | None = field(
        default=None,
        metadata={"help": "Encoding of the data files, such as `cp1251`. If unset, it is detected."},
    )
    dataset_transform: str | None = field(
        default=None,
        metadata={"help": "A function, as file.py:function, that maps a row to one of a known layout, or to None."},
    )
    skip_bad_rows: bool = field(
        default=False,
        metadata={"help": "Train on the rest of a file with bad rows, and list those in skipped_rows.jsonl."},
    )


def _entry(given: Any) -> Any:
    from ..mixing.sources import Entry

    if not isinstance(given, dict | str):
        return Entry(**vars(given))
    given = {"path": given} if isinstance(given, str) else given
    known = [item.name for item in fields(Entry)]
    if "path" not in given or given.keys() - known:
        raise SystemExit(
            f"error: an entry of `datasets` has the keys {list(given)}. It needs `path`, and may have {known[1:]}."
        )
    return Entry(**given)


class FileParser(TrlParser):
    """Takes several files, and turns evaluation on when there are rows for it, before the config checks its options."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._option_string_actions["--dataset_name"].nargs = "+"

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, rest = super().parse_known_args(args, namespace)
        if isinstance(names := options.dataset_name, list):
            if len(names) > 1 and (strays := [name for name in names if not _is_file(name)]):
                raise SystemExit(
                    f"error: --dataset_name takes several local files, but {strays[0]!r} is not one. Remove it, or "
                    "list the sources under `datasets:` in a --config file."
                )
            options.dataset_name = names[0] if len(names) == 1 else None
            options.datasets = options.datasets or (names if len(names) > 1 else [])
        options.datasets = list(map(_entry, options.datasets))
        is_split = options.test_split_size is not None and (options.datasets or _is_file(options.dataset_name))
        if not (options.dataset_eval_file or is_split):
            return options, rest
        is_saving_set = (options.save_strategy, options.save_steps) != ("steps", 500)
        if options.eval_strategy == "no":
            follows_saving = options.load_best_model_at_end and is_saving_set and options.save_strategy == "steps"
            if follows_saving and options.eval_steps is None:
                options.eval_steps = options.save_steps
            options.eval_strategy = "epoch" if options.eval_steps is None else "steps"
        if options.load_best_model_at_end and not is_saving_set:  # only a model that was saved can be the best
            options.save_strategy = options.eval_strategy
            options.save_steps = options.eval_steps or options.logging_steps
        return options, rest


def _is_file(name: str | None) -> bool:
    from ..data_files import is_data_file

    return bool(name and is_data_file(name))


def names_files(script_args: ScriptArguments, dataset_args: Any) -> bool:
    """Whether `load_files` loads the data: local files, a mixture, or a dataset with a transform."""
    from ..escaping import warn

    name = script_args.dataset_name
    if dataset_args.datasets or _is_file(name):
        return True
    for option in ("dataset_eval_file", "dataset_encoding", "skip_bad_rows"):
        if getattr(script_args, option, None):
            raise SystemExit(f"error: --{option} needs --dataset_name to be a local file, and {name!r} is not one.")
    if name and (table := next(Path(name).glob("**/*.[ct]sv"), None)):
        warn(
            f"{name} is a folder, so `datasets` reads it, and guesses the type of each cell: 007 becomes 7. To keep text "
            f"as typed, give a pattern in quotes, such as --dataset_name '{table.parent / ('*' + table.suffix)}'."
        )
    return bool(name and getattr(script_args, "dataset_transform", None))


def _report_skipped(skipped: list[dict[str, Any]], folder: str | None) -> None:
    from ..escaping import escape, warn

    if folder is None:
        return warn(f"Skipped {len(skipped):,} bad rows.") if skipped else None
    path = Path(folder, "skipped_rows.jsonl")
    if os.environ.get("RANK", "0") == "0":
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (escape(json.dumps(row, ensure_ascii=False), as_json=True) + "\n" for row in skipped)
        path.write_text("".join(lines), encoding="utf-8")
    if skipped:
        warn(f"Skipped {len(skipped):,} bad rows. {path} has the file, the line and the cause of each.")


def _train_and_eval(script_args: FileScriptArguments, loading: Any, mixture: Any) -> tuple[Any, Any]:
    from ..escaping import warn
    from ..mixing.joining import joined
    from ..mixing.mixture import mix
    from ..mixing.splitting import hold_out

    if mixture.datasets and script_args.dataset_name:
        warn("Both `datasets` and `dataset_name` are given, so `dataset_name` is ignored.")
    entries = list(map(_entry, mixture.datasets or [str(script_args.dataset_name)]))
    for entry in entries:
        if isinstance(entry.dataset_transform, str):
            entry.dataset_transform = load_function(entry.dataset_transform, "transform")
        if loading.streaming and mixture.test_split_size is not None and not (_is_file(entry.path) or entry.max_rows):
            raise ValueError(
                f"No share can be held out of the stream {entry.path}. Give it `max_rows`, or use --dataset_eval_file."
            )
    sources, reader = loading.sources(entries), loading.reader
    test = loading.files(script_args.dataset_eval_file) if script_args.dataset_eval_file else None
    if test is not None:
        reader.check(test, "eval")
    if not mixture.datasets and len(sources) == 1:
        reader.check(sources[0].dataset, "train")
        if mixture.test_split_size is None:
            return sources[0].dataset, test
        return hold_out([sources[0].dataset], mixture.test_split_size, loading.seed, reader)[0]
    mixed = mix(sources, mixture.test_split_size, loading.seed)
    if os.environ.get("RANK", "0") == "0":
        sys.stderr.write(mixed.table + "\n")
    if not mixed.held_out:
        return mixed.train, test
    is_single = len(sources) == 1 or reader.task == "ppo"
    return mixed.train, joined(list(mixed.held_out.values())) if is_single else mixed.held_out


def load_files(script_args: ScriptArguments, training_args: Any, task: str, mixture: Any) -> dict[str, Any]:
    """Return the train and eval datasets under the script's split names, or exit with a message."""
    from datasets import load_dataset
    from transformers import IntervalStrategy

    from ..mixing.sources import Loading
    from ..rows import Reader, Task
    from ..rows.reading.transforms import transform_dataset

    names = {item.name for item in fields(FileScriptArguments)}
    options = FileScriptArguments(**{name: value for name, value in vars(script_args).items() if name in names})
    transform = load_function(options.dataset_transform, "transform") if options.dataset_transform else None
    train, test = options.dataset_train_split, options.dataset_test_split
    if transform and not (mixture.datasets or _is_file(options.dataset_name)):
        splits = load_dataset(options.dataset_name, options.dataset_config, streaming=options.dataset_streaming)
        return {name: transform_dataset(splits[name], transform, name) for name in splits.keys() & {train, test}}
    if options.dataset_eval_file and mixture.test_split_size is not None:
        raise SystemExit("error: give --dataset_eval_file or --test_split_size, not both.")
    if options.dataset_eval_file or mixture.test_split_size is not None:
        if train == test:
            raise SystemExit("error: --dataset_train_split and --dataset_test_split must differ.")
        if training_args.eval_strategy == "no":
            training_args.eval_strategy = IntervalStrategy.EPOCH
    elif training_args.eval_strategy != "no" and train != test:
        raise SystemExit(
            "error: --eval_strategy is set, but there is nothing to evaluate on. Add --dataset_eval_file or "
            "--test_split_size."
        )
    text_field = training_args.dataset_text_field if task == "sft" else "text"
    seed = training_args.seed if training_args.data_seed is None else training_args.data_seed
    streaming = options.dataset_streaming or bool(mixture.datasets and mixture.streaming)
    skipped: list[dict[str, Any]] | None = [] if options.skip_bad_rows else None
    try:
        reader = Reader(Task(task), getattr(training_args, "dataset_columns", None), text_field)
        loading = Loading(reader, seed, streaming, options.dataset_encoding, transform, skipped)
        train_dataset, eval_dataset = _train_and_eval(options, loading, mixture)
    except (FileNotFoundError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    if skipped is not None:
        _report_skipped(skipped, training_args.output_dir)
    return {train: train_dataset} | ({} if eval_dataset is None else {test: eval_dataset})


def load_splits(script_args: FileScriptArguments, args: Any, mixture: Any, task: str) -> tuple[Any, Any]:
    """Return the train dataset and, if there is evaluation, the eval dataset, from wherever the arguments name."""
    from datasets import load_dataset

    if names_files(script_args, mixture):
        splits = load_files(script_args, args, task, mixture)
    elif script_args.dataset_name:
        splits = load_dataset(
            script_args.dataset_name, script_args.dataset_config, streaming=script_args.dataset_streaming
        )
    else:
        raise ValueError("There is no dataset. Give --dataset_name, or `datasets` in the --config file.")
    names = [script_args.dataset_train_split, *[script_args.dataset_test_split] * (args.eval_strategy != "no")]
    if missing := [name for name in names if name not in splits]:
        raise ValueError(f"The dataset has no split {missing[0]!r}. It has {list(splits)}.")
    return splits[names[0]], splits[names[1]] if names[1:] else None
