"""The command-line side of training from local files, and from mixtures."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

from trl.scripts.utils import ScriptArguments, TrlParser

from .common_options import opening
from .functions import METRICS, load_function, load_reward_function
from .older_options import add_older_names


_IN_A_FOLDER = dict.fromkeys(
    [".csv", ".tsv"], "and guesses the type of each cell: 007 becomes 7. To keep text as typed"
)
_IN_A_FOLDER |= dict.fromkeys(
    [".txt", ".md"],
    "a line to a row, if at all, so the model learns to stop at each line's end. To read each file as one document",
)
_FOR_ANY_SOURCE = ("dataset_transform", "system_prompt", "max_rows", "skip_rows", "stratify_by", "reward_funcs")


@dataclass
class FileScriptArguments(ScriptArguments):
    """The data options of every command. `dataset_name` may also be a local file, or a pattern for several."""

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
        metadata={"help": "Train on the rest of a dataset with bad rows, and list those in skipped_rows.jsonl."},
    )
    system_prompt: str | None = field(
        default=None,
        metadata={"help": "The system prompt for the rows that have none: its text, or a file that holds it."},
    )
    max_rows: int | None = field(
        default=None,
        metadata={"help": "Take a seeded sample of this many rows of each source, before any are held out."},
    )
    skip_rows: int | None = field(
        default=None,
        metadata={"help": "Leave out the rows that --max_rows would take at this size, such as an earlier stage's."},
    )
    stratify_by: str | None = field(
        default=None,
        metadata={"help": "A column whose values each get an equal share of --max_rows and of --test_split_size."},
    )


def _entry(given: Any) -> Any:
    from ..data.sources.sources import Entry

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
    """Takes several files and older names, and turns evaluation on when there are rows for it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._option_string_actions["--dataset_name"].nargs = "+"
        self.renamed = add_older_names(self)

    def format_help(self) -> str:
        if "--learning_rate" not in self._option_string_actions:
            return super().format_help()
        self.usage = argparse.SUPPRESS  # it has hundreds of lines
        return opening(self) + super().format_help()

    def set_defaults_with_config(self, **options: Any) -> list[str]:
        for old in self.renamed.keys() & options.keys():
            if self.renamed[old] in options:
                raise ValueError(f"The config has both `{self.renamed[old]}` and its older name `{old}`. Remove one.")
        return super().set_defaults_with_config(
            **{self.renamed.get(key, key): value for key, value in options.items()}
        )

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
        has_eval_rows = options.dataset_eval_file or options.test_split_size is not None
        if not has_eval_rows or "eval_strategy" not in options:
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


def with_data_options(make_parser: Callable[..., TrlParser]) -> Callable[..., TrlParser]:
    """Decorate a training script's `make_parser`, so that it returns a `FileParser` with our data options."""

    @wraps(make_parser)
    def make(subparsers: Any = None, prog: str | None = None) -> TrlParser:
        parser = make_parser(subparsers, prog)
        if subparsers is not None:
            return parser
        groups = [FileScriptArguments if group is ScriptArguments else group for group in parser.dataclass_types]
        return FileParser(groups, prog=prog)

    return make


def _is_file(name: str | None) -> bool:
    from ..data.files.loader import is_data_file

    return bool(name and is_data_file(name))


def _warn_of_folder(name: str | None) -> None:
    from ..common.escaping import warn

    files = Path(name).rglob("*.*") if name and Path(name).is_dir() else ()
    file = next((path for path in files if path.suffix in _IN_A_FOLDER and path.stem.upper() != "README"), None)
    if file is not None:
        pattern = file.parent / f"*{file.suffix}"
        warn(
            f"{name} is a folder, so `datasets` reads it, {_IN_A_FOLDER[file.suffix]}, give a pattern in quotes, such as --dataset_name '{pattern}'."
        )


def names_files(script_args: ScriptArguments, dataset_args: Any) -> bool:
    """Whether `load_files` loads the data: local files, a mixture, or a dataset with one of our options."""
    name = script_args.dataset_name
    for entry in dataset_args.datasets:
        _warn_of_folder(_entry(entry).path)
    if dataset_args.datasets or _is_file(name):
        return True
    for option in ("dataset_eval_file", "dataset_encoding"):
        if getattr(script_args, option, None):
            raise SystemExit(f"error: --{option} needs --dataset_name to be a local file, and {name!r} is not one.")
    _warn_of_folder(name)
    options = [getattr(script_args, option, None) for option in _FOR_ANY_SOURCE] + [dataset_args.test_split_size]
    skips = getattr(script_args, "skip_bad_rows", False)
    return bool(name) and (skips or any(option is not None for option in options))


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


def entries_of(script_args: ScriptArguments, mixture: Any) -> list[Any]:
    """The sources that the arguments name."""
    from ..data.sources.sources import Entry

    if mixture.datasets:
        return list(map(_entry, mixture.datasets))
    if not script_args.dataset_name:
        raise ValueError("There is no dataset. Give --dataset_name, or `datasets` in the --config file.")
    return [Entry(script_args.dataset_name, script_args.dataset_config, split=script_args.dataset_train_split)]


def fits_task(task: str, script_args: FileScriptArguments, args: Any, mixture: Any) -> bool:
    """Whether the first source has a layout that `task` reads."""
    from ..data.layouts.reader import Reader
    from ..data.sources.sources import Loading
    from ..data.task import Task

    entry = entries_of(script_args, mixture)[0]
    function = entry.dataset_transform or script_args.dataset_transform
    columns = entry.dataset_columns or args.dataset_columns
    reader = Reader(Task.GRPO, columns, args.dataset_text_field).for_task(Task(task))
    transform = load_function(function, "transform") if isinstance(function, str) else function
    streaming = mixture.streaming or script_args.dataset_streaming
    return Loading(reader, streaming=streaming, encoding=script_args.dataset_encoding, transform=transform).fits(entry)


def _train_and_eval(script_args: FileScriptArguments, loading: Any, mixture: Any, eval_entry: Any) -> tuple[Any, Any]:
    from ..common.escaping import warn
    from ..data.sources.joining import joined
    from ..data.sources.mixture import mix
    from ..data.sources.splitting import hold_out

    if mixture.datasets and script_args.dataset_name:
        warn("Both `datasets` and `dataset_name` are given, so `dataset_name` is ignored.")
    entries, test_size = entries_of(script_args, mixture), mixture.test_split_size
    for entry in entries:
        if isinstance(entry.dataset_transform, str):
            entry.dataset_transform = load_function(entry.dataset_transform, "transform")
        is_bounded = _is_file(entry.path) or entry.max_rows or loading.max_rows
        if loading.streaming and test_size is not None and not is_bounded:
            raise ValueError(
                f"No share can be held out of the stream {entry.path}. Give it `max_rows`, or use --dataset_eval_file."
            )
    sizes = [test_size, loading.max_rows, loading.skip_rows, *(entry.max_rows for entry in entries)]
    if loading.stratify_by is not None and all(size is None for size in sizes):
        raise ValueError("--stratify_by balances a sample or a held-out split. Add --max_rows or --test_split_size.")
    sources, reader = loading.sources(entries), loading.reader
    test = None if eval_entry is None else loading.whole(eval_entry)
    if test is not None:
        reader.check(test, "eval")
    if not mixture.datasets and len(sources) == 1:
        reader.check(sources[0].dataset, "train")
        if test_size is None:
            return sources[0].dataset, test
        return hold_out([sources[0].dataset], test_size, loading.seed, reader)[0]
    mixed = mix(sources, test_size, loading.seed)
    if os.environ.get("RANK", "0") == "0":
        sys.stderr.write(mixed.table + "\n")
    if not mixed.held_out:
        return mixed.train, test
    is_single = len(sources) == 1 or reader.task == "ppo"
    return mixed.train, joined(list(mixed.held_out.values())) if is_single else mixed.held_out


def _eval_entry(options: FileScriptArguments, mixture: Any, evaluates: bool) -> Any:
    """The source of the eval rows, unless they are held out or there are none."""
    from ..data.sources.sources import Entry

    if options.dataset_eval_file:
        return Entry(options.dataset_eval_file)
    if not evaluates or mixture.test_split_size is not None:
        return None
    if not mixture.datasets and not _is_file(options.dataset_name):
        return replace(entries_of(options, mixture)[0], split=options.dataset_test_split)
    if options.dataset_train_split != options.dataset_test_split:
        raise ValueError(
            "--eval_strategy is set, but there is nothing to evaluate on. Add --dataset_eval_file or --test_split_size."
        )
    return None


def load_rows(
    script_args: ScriptArguments, args: Any, task: str, mixture: Any, additions: Sequence[Any] = ()
) -> tuple[Any, Any]:
    """Return the rows to train on and those to evaluate on, if any. Every command gets its data from here."""
    from ..data.bad_rows import BadRows
    from ..data.layouts.known import is_internal
    from ..data.layouts.reader import Reader
    from ..data.layouts.storage import column_names
    from ..data.sources.additions import with_references, with_system_prompt
    from ..data.sources.sources import Loading
    from ..evaluation.calling import refuse_missing_arguments

    names = {item.name for item in fields(FileScriptArguments)}
    options = FileScriptArguments(**{name: value for name, value in vars(script_args).items() if name in names})
    if options.dataset_eval_file and mixture.test_split_size is not None:
        raise ValueError("give --dataset_eval_file or --test_split_size, not both.")
    reward_names = getattr(script_args, "reward_funcs", None) or ()
    if any(name in METRICS for name in reward_names):
        additions = [*additions, with_references]
    if options.system_prompt is not None:
        additions = [*additions, partial(with_system_prompt, _system_prompt(options.system_prompt))]
    args.skip_bad_rows = options.skip_bad_rows
    loading = Loading(
        Reader.of(task, args),
        seed=args.seed if args.data_seed is None else args.data_seed,
        streaming=options.dataset_streaming or bool(mixture.datasets and mixture.streaming),
        encoding=options.dataset_encoding,
        transform=load_function(options.dataset_transform, "transform") if options.dataset_transform else None,
        skipped=[] if options.skip_bad_rows else None,
        bad_rows=BadRows.of(args),
        max_rows=options.max_rows,
        skip_rows=options.skip_rows,
        stratify_by=options.stratify_by,
        additions=additions,
    )
    splits = _train_and_eval(options, loading, mixture, _eval_entry(options, mixture, args.eval_strategy != "no"))
    for name in reward_names:
        columns = [column for column in column_names(splits[0]) if not is_internal(column)]
        refuse_missing_arguments(load_reward_function(name), [*columns, *loading.reader.mapped])
    loading.bad_rows.record(loading.skipped or [])
    return splits


def load_files(script_args: ScriptArguments, training_args: Any, task: str, mixture: Any) -> dict[str, Any]:
    """Return the train and eval datasets under the script's split names, or exit with a message."""
    from transformers import IntervalStrategy

    from ..data.bad_rows import BadRows

    train, test = script_args.dataset_train_split, script_args.dataset_test_split
    if getattr(script_args, "dataset_eval_file", None) or mixture.test_split_size is not None:
        if train == test:
            raise SystemExit("error: --dataset_train_split and --dataset_test_split must differ.")
        if training_args.eval_strategy == "no":
            training_args.eval_strategy = IntervalStrategy.EPOCH
    if getattr(script_args, "skip_bad_rows", False) and os.environ.get("RANK", "0") == "0":
        BadRows.of(training_args).start_anew()
    try:
        train_dataset, eval_dataset = load_rows(script_args, training_args, task, mixture)
    except (FileNotFoundError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    return {train: train_dataset} | ({} if eval_dataset is None or test == train else {test: eval_dataset})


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
