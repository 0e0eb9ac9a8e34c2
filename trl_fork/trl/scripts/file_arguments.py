"""The command-line side of training from a local file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .utils import ScriptArguments, TrlParser, get_dataset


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
    """

    dataset_eval_file: str | None = field(
        default=None,
        metadata={
            "help": "File to evaluate on, when `dataset_name` is a local file. Unless `eval_strategy` or "
            "`eval_steps` is set, evaluation runs after each epoch."
        },
    )
    dataset_encoding: str | None = field(
        default=None,
        metadata={"help": "Encoding of the data files, such as `cp1251`. If unset, it is detected."},
    )


class FileParser(TrlParser):
    """Turns evaluation on when there are files to evaluate on. The config checks its options as it is made."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, rest = super().parse_known_args(args, namespace)
        is_split = options.test_split_size is not None and not options.datasets and _is_file(options.dataset_name)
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
    """Whether the data comes from local files. A mixture takes precedence over `dataset_name`."""
    from ..escaping import warn

    name = script_args.dataset_name
    if not dataset_args.datasets and _is_file(name):
        return True
    if isinstance(script_args, FileScriptArguments) and (
        script_args.dataset_eval_file or script_args.dataset_encoding
    ):
        raise SystemExit(
            "error: --dataset_eval_file and --dataset_encoding need --dataset_name to be a local file, and "
            f"{name!r} is not one."
        )
    if not dataset_args.datasets and name and (table := next(Path(name).glob("**/*.[ct]sv"), None)):
        warn(
            f"{name} is a folder, so `datasets` reads it, and guesses the type of each cell: 007 becomes 7. To keep text "
            f"as typed, give a pattern in quotes, such as --dataset_name '{table.parent / ('*' + table.suffix)}'."
        )
    return False


def load_files(
    script_args: ScriptArguments, training_args: Any, task: str, test_split_size: float | None = None
) -> dict[str, Any]:
    """Return the train and eval datasets under the script's split names, or exit with a message."""
    from transformers import IntervalStrategy

    from ..data_files import load_data_file
    from ..data_files.splitting import hold_out
    from ..rows import Reader, Task

    train, test = script_args.dataset_train_split, script_args.dataset_test_split
    eval_file, encoding = (getattr(script_args, name, None) for name in ("dataset_eval_file", "dataset_encoding"))
    if eval_file and test_split_size is not None:
        raise SystemExit("error: give --dataset_eval_file or --test_split_size, not both.")
    if eval_file or test_split_size is not None:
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
    columns = getattr(training_args, "dataset_columns", None)
    files = {train: script_args.dataset_name} | ({test: eval_file} if eval_file else {})
    try:
        reader, splits = Reader(Task(task), columns, text_field), {}
        for split, path in files.items():
            splits[split] = load_data_file(
                str(path), task, script_args.dataset_streaming, encoding, text_field, columns
            )
            reader.check(splits[split], split)
        if test_split_size is not None:
            seed = training_args.seed if training_args.data_seed is None else training_args.data_seed
            splits[train], splits[test] = hold_out(splits[train], test_split_size, seed, reader)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    return splits


def load_splits(script_args: FileScriptArguments, args: Any, mixture: Any, task: str) -> tuple[Any, Any]:
    """Return the train dataset and, if there is evaluation, the eval dataset, from wherever the arguments name."""
    from datasets import load_dataset

    if names_files(script_args, mixture):
        splits = load_files(script_args, args, task, mixture.test_split_size)
    elif mixture.datasets:
        splits = get_dataset(mixture)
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
