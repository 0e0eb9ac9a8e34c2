"""What `trl evaluate` and `trl generate` share: their options, their launch, and the way to their rows and models."""

import importlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch.distributed import run as torchrun
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer

from trl.cli.commands import get_commands
from trl.cli.commands.training import TrainingCommand
from trl.scripts.utils import DatasetMixtureConfig
from trl.trainer.model_config import ModelConfig
from trl.trainer.utils import get_quantization_config

from ..common.options import option
from ..data.dataset import by_name, column_names
from ..data.files.loader import paths_of
from ..data.layouts.known import TOKENS
from ..data.layouts.unread import with_image_column
from ..data.task import Task
from ..evaluation.candidate import Candidate, Serving, is_reward_model, sees_images
from ..evaluation.loop import Journal, Loop
from ..evaluation.rows import EvalRows
from ..hooks.options import template_path
from .data_options import FileParser, FileScriptArguments
from .file_arguments import load_rows, warn_of_other_draw
from .functions import load_reward_function
from .slips import refuse_unknown


@dataclass
class InferenceArguments(FileScriptArguments):
    model_name_or_path: str | None = option(None, "A model, or an adapter.")
    dataset_columns: dict[str, Any] | str | None = option(None, "As in `trl sft`.")
    chat_template_path: str | None = option(
        None, "As in `trl sft`: the chat template of the model and of any baseline."
    )
    dataset_text_field: str = option("text", "As in `trl sft`.")
    skip_bad_rows: bool = option(False, "As in `trl sft`.")
    accept_label_findings: list[str] | None = option(None, "As in `trl sft`.")
    max_samples: int | None = option(None, "Take only the first rows. For a sample, use --max_rows.")
    generation_kwargs: dict[str, Any] | str | None = option(None, "Options of `GenerationConfig`, as JSON.")
    reward_funcs: list[str] | None = option(None, "As in `trl grpo`: functions, or metrics such as exact_match.")
    reward_model_path: str | None = option(None, "A reward model to score the generations with.")
    per_device_eval_batch_size: int = option(8, "The number of sequences in a batch.")
    prefix_sharing: bool = option(True, "Compute each shared prefix once, if that is exact for the model.")
    max_tokens_per_pass: int | str | None = option(None, "Run a batch in parts of at most this many tokens.")
    max_pixels: int | None = option(None, "As in `trl sft`. By default, a baseline gets the model's setting.")
    video_fps: float | None = option(None, "As in `trl sft`.")
    load_in_4bit: bool = option(False, "Quantize the model, or an adapter's base, as `trl sft` does.")
    load_in_8bit: bool = option(False, "Likewise, in 8 bits.")
    bnb_4bit_quant_type: str = option("nf4", "As in `trl sft`.", choices=["fp4", "nf4"])
    use_bnb_nested_quant: bool = option(False, "As in `trl sft`.")
    seed: int = option(42, "The seed of sampling and, unless --data_seed is given, of the choice of rows.")
    data_seed: int | None = option(None, "The seed of --max_rows and --test_split_size.")
    dtype: str | None = option(
        None,
        "By default the saved one on a GPU, and float32 on a CPU.",
        choices=["auto", "float32", "bfloat16", "float16"],
    )
    trust_remote_code: bool = option(False, "Run a model's own code.")
    nproc_per_node: int = option(1, "The number of processes, each with its own copy of the model.")

    def __post_init__(self) -> None:
        for name in ("dataset_columns", "generation_kwargs"):
            if isinstance(getattr(self, name), str):
                setattr(self, name, json.loads(getattr(self, name)))


def _chat_template(name: str | None) -> str | None:
    path = template_path(name)
    if path is not None and path.endswith((".jinja", ".j2")):
        return Path(path).read_text(encoding="utf-8")
    return path and AutoTokenizer.from_pretrained(path).get_chat_template()


def _serving(options: InferenceArguments, journal: Journal) -> Serving:
    on_cpu = not torch.accelerator.is_available()
    state = PartialState(cpu=on_cpu)
    loop = Loop(state.device, options.seed, state.process_index, state.num_processes, journal=journal)
    loop.is_silent = not state.is_main_process
    dtype = options.dtype or ("float32" if on_cpu else "auto")
    loading: dict[str, Any] = {"dtype": dtype, "trust_remote_code": options.trust_remote_code}
    shared = {item.name: getattr(options, item.name) for item in fields(ModelConfig) if item.name in vars(options)}
    if quantization := get_quantization_config(replace(ModelConfig(**shared), dtype=dtype)):
        loading["quantization_config"] = quantization
    budget = str(options.max_tokens_per_pass or "auto").lower()
    if budget != "auto" and not (budget.isdecimal() and int(budget)):
        raise ValueError(f'--max_tokens_per_pass must be at least 1, or "auto". Got {budget!r}.')
    kwargs: Any = options.generation_kwargs or {}
    tokens = None if budget == "auto" else int(budget)  # with no budget, a batch is cut only if it does not fit
    template, accepted = _chat_template(options.chat_template_path), options.accept_label_findings or ()
    size, shares = options.per_device_eval_batch_size, options.prefix_sharing
    media = options.max_pixels, options.video_fps
    return Serving(loop, loading, size, kwargs, shares, tokens, template, accepted, *media)


class Job:
    """One run of either command. It loads no weights until it is asked for a model."""

    def __init__(
        self, options: InferenceArguments, mixture: DatasetMixtureConfig, folder: Path, progress: str
    ) -> None:
        if options.model_name_or_path is None:
            raise ValueError("There is no model. Give --model_name_or_path.")
        if min(options.per_device_eval_batch_size, 1 if options.max_samples is None else options.max_samples) < 1:
            raise ValueError("--max_samples and --per_device_eval_batch_size must be at least 1.")
        if options.reward_model_path and not is_reward_model(options.reward_model_path):
            raise ValueError(f"{options.reward_model_path} is not a reward model. Give the output of `trl reward`.")
        self.options, self.mixture, self.journal = options, mixture, Journal(folder / progress)
        self.functions = list(map(load_reward_function, options.reward_funcs or ()))
        self.serving = _serving(options, self.journal)
        self.is_main = self.serving.loop.replica == 0
        vars(options)["output_dir"] = str(folder)  # where skipped rows are recorded

    def rows(self, task: Task, held_out: bool) -> EvalRows:
        """Return the rows that a training command would train on or, with `held_out`, those that it would evaluate on."""
        options, args = self.options, replace(self.options)
        vars(args)["output_dir"] = vars(options)["output_dir"]
        train, test = load_rows(
            options, args, task, self.mixture, name="eval" if held_out else "input", keeps_given=True
        )
        datasets = list(by_name(test if held_out and test is not None else train).values())
        if not set(TOKENS).isdisjoint(column_names(datasets[0])):
            raise ValueError("The rows hold tokens, which belong to one tokenizer. Give the text.")
        if sees_images(str(options.model_name_or_path)):
            datasets = [with_image_column(dataset, {}) for dataset in datasets]
        return EvalRows(task, datasets, args.system_prompt, options.max_samples)

    def _inputs(self) -> set[Path]:
        options = self.options
        names = [options.dataset_name, options.dataset_eval_file, *(entry.path for entry in self.mixture.datasets)]
        names += tree_leaves([entry.data_files for entry in self.mixture.datasets])
        patterns = [os.path.join(name, "**") if os.path.isdir(name) else name for name in names if name]
        return {path.resolve() for pattern in patterns for path in paths_of(pattern)}

    def refuse_to_replace(self, outputs: list[Path], option: str, overwrites: bool) -> None:
        """What a run did not write, it does not replace. `option` names another place."""
        earlier = [path for path in outputs if path.exists()]
        if read := self._inputs().intersection(path.resolve() for path in earlier):
            raise ValueError(f"This would overwrite the dataset {read.pop()}. Give another {option}.")
        if earlier and not overwrites:
            raise ValueError(f"{earlier[0]} already exists. Give another {option}, or replace it with --overwrite.")

    def load(self, path: str, rows: EvalRows) -> Candidate:
        warn_of_other_draw(path, self.options, self.mixture)
        return Candidate(path, self.serving, rows)

    def reward_model(self, rows: EvalRows) -> Candidate | None:
        path = self.options.reward_model_path
        return Candidate(path, self.serving, rows) if path else None


def _training_options() -> set[str]:
    names = [command.name for command in get_commands() if isinstance(command, TrainingCommand)]
    parsers = [importlib.import_module(f"trl.scripts.{name}").make_parser() for name in names]
    return {flag for parser in parsers for flag in parser._option_string_actions}


def _parse(name: str, kind: type, argv: list[str]) -> tuple[Any, DatasetMixtureConfig]:
    """A --config file may be that of a training command, whose other keys are then passed over."""
    groups: Any = (kind, DatasetMixtureConfig)
    parser = FileParser(
        groups, prog=f"trl {name}", description="Options may also come from a YAML file: --config FILE."
    )
    options, mixture, keys, flags = parser.parse_args_and_config(argv, True, separate_remaining_strings=True)
    known = _training_options() if keys else set()
    refuse_unknown(parser, [key for key in keys[::2] if key not in known])
    refuse_unknown(parser, flags, takes_launcher_flags=False)
    return options, mixture


def run_command(name: str, kind: type, work: Callable[[Any, DatasetMixtureConfig], str], argv: list[str]) -> int:
    """Parse `argv` into `kind`, run `work` on each process, and print what it returns. Return the exit code."""
    options, mixture = _parse(name, kind, argv)
    if options.nproc_per_node > 1 and "RANK" not in os.environ:
        launch = ["--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={options.nproc_per_node}"]
        torchrun.main([*launch, "--module", "trl.cli.main", name, *argv])
        return 0
    report = work(options, mixture)
    state = PartialState()
    if state.is_main_process:
        sys.stdout.write(report + "\n")
    state.destroy_process_group()
    return 0
