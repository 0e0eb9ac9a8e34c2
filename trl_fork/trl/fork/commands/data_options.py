"""The data options of every command, and how the command line and a config settle them."""

import argparse
import os
from argparse import ArgumentParser
from dataclasses import dataclass, fields
from typing import Any

import torch

from trl.scripts.utils import DatasetConfig, ScriptArguments, TrlParser

from ..common.options import option
from ..common.wrapping import Function, around
from ..data.files.loader import is_data_file
from ..data.sources.sources import Entry
from .older_options import add_older_names


_LAUNCH = {
    "--config FILE": "Any of the options, in YAML. Flags win over it.",
    "--nproc_per_node N": "The number of processes. By default, one for each GPU.",
    "--accelerate_config NAME": "Launch with accelerate: zero2, zero3, fsdp2, multi_gpu or a file.",
}
_COMMON = {
    "--model_name_or_path PATH": "A model or an adapter: a folder, or an id on the Hub.",
    "--dataset_name NAME": "Files (JSONL, CSV, Parquet and others), or an id on the Hub.",
    "--dataset_columns JSON": 'Which column is which: {"question": "text", "answer": "category"}.',
    "--prompt_template TEXT": "Make the question of columns: 'Translate: {english}'. Likewise --answer_template.",
    "--system_prompt TEXT": "The system prompt, or a file that holds it.",
    "--image_root DIR": "Where relative paths of images start.",
    "--max_pixels N": "Scale images down to this, which decides what they cost.",
    "--freeze_vision_tower": "Train only the language model, so that each image is computed once.",
    "--max_rows N": "Take a seeded sample of the rows.",
    "--test_split_size SIZE": "Hold out this share or number of rows, to evaluate on.",
    "--output_dir DIR": "Where the model and its checkpoints go.",
    "--reward_funcs NAME": "file.py:function, or a metric such as exact_match.",
    "--use_peft": "Train a LoRA, and not all the weights.",
    "--lora_r N": "Its rank.",
    "--lora_target_modules NAME": "Its layers. `all-linear` learns best.",
    "--load_in_4bit": "Quantize the base, for QLoRA.",
    "--dtype TYPE": "That of the weights. The default is float32; bfloat16 halves their memory.",
    "--bf16 false": "Compute without bf16, as most CPUs must.",
    "--learning_rate RATE": "By default, a LoRA gets ten times the rate for all weights.",
    "--num_train_epochs N": "Or --max_steps.",
    "--per_device_train_batch_size N": "Rows in a micro-batch.",
    "--gradient_accumulation_steps N": "Micro-batches in a step.",
    "--max_length N": "Cut rows to this many tokens. By default, nothing is cut.",
    "--max_completion_length N": "The most tokens to generate.",
    "--max_tokens_per_pass auto": "Compute shared prefixes once, in passes that fit in memory.",
    "--resume_from_checkpoint": "Go on from the last checkpoint in --output_dir.",
}
_UNSET = object()
_OF_A_DATASET = ("dataset_eval_file", "test_split_size", "max_rows", "skip_rows", "stratify_by")


def opening(parser: ArgumentParser) -> str:
    own = {flag: text for flag, text in _COMMON.items() if flag.split()[0] in parser._option_string_actions}
    lines = [f"  {flag:33} {text}" for flag, text in (own | _LAUNCH).items()]
    return "\n".join([f"usage: {parser.prog} [options]", "", "Most runs need only these:", *lines, "", "All the "])


def is_file(name: str | None) -> bool:
    return bool(name and is_data_file(name))


@dataclass
class FileScriptArguments(ScriptArguments):
    """The data options of every command. `dataset_name` may also be a local file, or a pattern for several."""

    dataset_eval_file: str | None = option(
        None,
        "File to evaluate on, beside local files or a mixture. Unless `eval_strategy` or "
        "`eval_steps` is set, evaluation runs after each epoch.",
    )
    dataset_encoding: str | None = option(
        None, "Encoding of the data files, such as `cp1251`. If unset, it is detected."
    )
    dataset_transform: str | None = option(
        None, "A function, as file.py:function, that maps a row to one of a known layout, or to None."
    )
    prompt_template: str | None = option(
        None, "The user's turn of each row: text in which {column} stands for a cell."
    )
    answer_template: str | None = option(None, "The answer of each row: text in which {column} stands for a cell.")
    image_root: str | None = option(
        None, "The folder at which relative paths of images start. By default, that of the data file."
    )
    system_prompt: str | None = option(
        None, "The system prompt for the rows that have none: its text, or a file that holds it."
    )
    max_rows: int | None = option(
        None, "Take a seeded sample of this many rows of each source, before any are held out."
    )
    skip_rows: int | None = option(
        None, "Leave out the rows that --max_rows would take at this size, such as an earlier stage's."
    )
    stratify_by: str | None = option(
        None, "A column whose values each get an equal share of --max_rows and of --test_split_size."
    )


def entry_of(given: DatasetConfig | dict[str, Any] | str) -> Entry:
    if not isinstance(given, dict | str):
        return Entry(**vars(given))
    given = {"path": given} if isinstance(given, str) else given
    known = [item.name for item in fields(Entry)]
    if "path" not in given or given.keys() - known:
        raise SystemExit(
            f"error: an entry of `datasets` has the keys {list(given)}. It needs `path`, and may have {known[1:]}."
        )
    return Entry(**given)


def _would_train_apart(options: argparse.Namespace) -> bool:
    """Without a GPU or an engine, a launcher's processes find each other only with `use_cpu`."""
    engines = options.deepspeed, options.fsdp, os.getenv("ACCELERATE_USE_DEEPSPEED"), os.getenv("ACCELERATE_USE_FSDP")
    return "RANK" in os.environ and not torch.accelerator.is_available() and not any(engines)


class FileParser(TrlParser):
    """Takes several files and older names, and turns evaluation on when there are rows for it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._option_string_actions["--dataset_name"].nargs = "+"
        self.renamed = add_older_names(self)
        self.configured: dict[str, Any] = {}

    def format_help(self) -> str:
        if "--learning_rate" not in self._option_string_actions:
            return super().format_help()
        self.usage = argparse.SUPPRESS  # it has hundreds of lines
        return opening(self) + super().format_help()

    def set_defaults_with_config(self, **options: Any) -> list[str]:
        for old in self.renamed.keys() & options.keys():
            if self.renamed[old] in options:
                raise ValueError(f"The config has both `{self.renamed[old]}` and its older name `{old}`. Remove one.")
        self.configured = {self.renamed.get(key, key): value for key, value in options.items()}
        return super().set_defaults_with_config(**self.configured)

    def _typed(self, args: Any) -> set[str]:
        """The options that are on the command line itself."""
        unset = argparse.Namespace(**{action.dest: _UNSET for action in self._actions})
        return {name for name, value in vars(super().parse_known_args(args, unset)[0]).items() if value is not _UNSET}

    def _overruled(self, options: argparse.Namespace, typed: set[str]) -> list[str]:
        """The config's options that would take the place of what is typed, or cut it."""
        rivals = {"dataset_eval_file": "test_split_size", "test_split_size": "dataset_eval_file"}
        names = [rivals[name] for name in typed & rivals.keys()]
        if "dataset_name" not in typed:
            return names
        own = self.configured.get("dataset_name") or self.configured.get("datasets")
        if "learning_rate" in options or options.dataset_name in (own, [own]):
            return [*names, "datasets"]
        if own is None and "baseline" in options and "test_split_size" in self.configured.keys() - typed:
            raise SystemExit(
                "error: the config holds rows out of a dataset that it does not name. To score those rows, repeat "
                "--test_split_size. To score a whole file, give it as --dataset_eval_file."
            )
        return [*names, "datasets", *(["dataset_eval_file"] if own is None else _OF_A_DATASET)]

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options, rest = super().parse_known_args(args, namespace)
        typed = self._typed(args)
        for name in set(self._overruled(options, typed)) - typed:
            setattr(options, name, [] if name == "datasets" else None)
        if isinstance(names := options.dataset_name, list):
            if len(names) > 1 and (strays := [name for name in names if not is_file(name)]):
                raise SystemExit(
                    f"error: --dataset_name takes several local files, but {strays[0]!r} is not one. Remove it, or "
                    "list the sources under `datasets:` in a --config file."
                )
            options.dataset_name = names[0] if len(names) == 1 else None
            options.datasets = options.datasets or (names if len(names) > 1 else [])
        options.datasets = list(map(entry_of, options.datasets))
        if "use_cpu" in options and not options.use_cpu and _would_train_apart(options):
            options.use_cpu, options.bf16 = True, bool(options.bf16)  # in the precision of one process
        has_eval_rows = options.dataset_eval_file or options.test_split_size is not None
        if not has_eval_rows or "eval_strategy" not in options:
            return options, rest
        is_saving_set = (options.save_strategy, options.save_steps) != ("steps", 500)
        if "eval_strategy" not in {*typed, *self.configured}:
            follows_saving = options.load_best_model_at_end and is_saving_set and options.save_strategy == "steps"
            if follows_saving and options.eval_steps is None:
                options.eval_steps = options.save_steps
            options.eval_strategy = "epoch" if options.eval_steps is None else "steps"
        if options.load_best_model_at_end and not is_saving_set:  # only a model that was saved can be the best
            options.save_strategy = options.eval_strategy
            options.save_steps = options.eval_steps or options.logging_steps
        return options, rest


@around
def with_data_options(make_parser: Function, subparsers: Any = None, prog: str | None = None) -> TrlParser:
    """Decorate a training script's `make_parser`, so that it returns a `FileParser` with our data options."""
    parser = make_parser(subparsers, prog)
    if subparsers is not None:
        return parser
    groups = [FileScriptArguments if group is ScriptArguments else group for group in parser.dataclass_types]
    return FileParser(groups, prog=prog)
