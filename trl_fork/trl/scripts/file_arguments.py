"""The command-line side of training from a local file."""

from dataclasses import dataclass, field
from typing import Any

from .utils import ScriptArguments


@dataclass
class FileScriptArguments(ScriptArguments):
    """
    Arguments of the scripts whose `dataset_name` may also be a JSONL, JSON, CSV, TSV or Parquet file.

    Args:
        dataset_eval_file (`str`, *optional*):
            File to evaluate on. Unless `eval_strategy` is set, evaluation runs after each epoch.
        dataset_encoding (`str`, *optional*):
            Encoding of the files. If `None`, it is detected.
    """

    dataset_eval_file: str | None = field(
        default=None,
        metadata={
            "help": "File to evaluate on, when `dataset_name` is a JSONL, JSON, CSV, TSV or Parquet file. Unless "
            "`eval_strategy` is set, evaluation runs after each epoch."
        },
    )
    dataset_encoding: str | None = field(
        default=None,
        metadata={"help": "Encoding of the data files, such as `cp1251`. If unset, it is detected."},
    )


def names_files(script_args: ScriptArguments, dataset_args: Any) -> bool:
    """Whether the data comes from local files. A mixture takes precedence over `dataset_name`."""
    from ..data_files import is_data_file

    is_file = not dataset_args.datasets and bool(script_args.dataset_name and is_data_file(script_args.dataset_name))
    if not is_file and isinstance(script_args, FileScriptArguments):
        if script_args.dataset_eval_file or script_args.dataset_encoding:
            raise SystemExit(
                "error: --dataset_eval_file and --dataset_encoding need --dataset_name to be a local file, and "
                f"{script_args.dataset_name!r} is not one."
            )
    return is_file


def load_files(script_args: ScriptArguments, training_args: Any, task: str) -> dict[str, Any]:
    """Return the train and eval datasets under the script's split names, or exit with a message."""
    from transformers import IntervalStrategy

    from ..data_files import DataFileError, load_data_file

    args = FileScriptArguments(**vars(script_args))
    files = {args.dataset_train_split: str(args.dataset_name)}
    if args.dataset_eval_file:
        if args.dataset_test_split in files:
            raise SystemExit("error: --dataset_train_split and --dataset_test_split must differ.")
        files[args.dataset_test_split] = args.dataset_eval_file
        if training_args.eval_strategy == "no":
            training_args.eval_strategy = IntervalStrategy.EPOCH
    elif training_args.eval_strategy != "no" and args.dataset_test_split not in files:
        raise SystemExit(
            "error: --eval_strategy is set, but there is nothing to evaluate on. Add --dataset_eval_file."
        )
    text_field = training_args.dataset_text_field if task == "sft" else "text"
    try:
        return {
            split: load_data_file(path, task, args.dataset_streaming, args.dataset_encoding, text_field)
            for split, path in files.items()
        }
    except DataFileError as error:
        raise SystemExit(f"error: {error}") from None
