"""`trl check-labels`: build the trainer that `trl sft` would build, without weights, and check its labels."""

import json
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import load_dataset
from jinja2 import TemplateError

from .. import DatasetMixtureConfig, ModelConfig, SFTConfig, SFTTrainer, TrlParser, get_dataset
from ..label_check import LabelReport
from ..label_check.rendering import escape
from ..trainer.utils import model_accepts_images
from .file_arguments import FileScriptArguments, load_files, names_files


# What a training run needs, and a look at its data does not
_NO_HARDWARE = {
    **dict.fromkeys(["bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "torch_compile", "use_liger_kernel"], False),
    **dict.fromkeys(["push_to_hub", "activation_offloading", "predict_with_generate"], False),
    **dict.fromkeys(["tf32", "deepspeed", "fsdp_config", "parallelism_config", "ddp_backend"]),
    "fsdp": SFTConfig.fsdp,  # the default, whose type depends on the transformers version
    "use_cpu": True,
    "report_to": "none",
    "max_steps": 1,
}


@dataclass
class _CheckConfig(SFTConfig):
    report_json: str | None = field(default=None, metadata={"help": "Write the report to this file, as JSON."})

    def __post_init__(self) -> None:
        for name, value in _NO_HARDWARE.items():
            setattr(self, name, value)
        super().__post_init__()


class _WeightlessTrainer(SFTTrainer):
    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """The parameters are on the meta device, so there is nothing to move."""


def _weightless_model(model_args: ModelConfig, args: Any) -> tuple[Any, Any]:
    name, init_kwargs = model_args.model_name_or_path, args.model_init_kwargs or {}
    revision, args.model_init_kwargs = init_kwargs.get("revision", model_args.model_revision), None
    kwargs = {"revision": revision, "trust_remote_code": args.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(name, **kwargs)
    with torch.device("meta"):
        if architecture := getattr(transformers, (config.architectures or [""])[0], None):
            model = architecture(config)
        else:
            is_vlm = hasattr(config, "vision_config")
            auto_class = transformers.AutoModelForImageTextToText if is_vlm else transformers.AutoModelForCausalLM
            model = auto_class.from_config(config, trust_remote_code=args.trust_remote_code)
    try:
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, revision=revision)
    except OSError:  # it has none, so the one made from its config holds
        pass
    # `chat_template_path` may add tokens, and there are no weights to draw their embeddings from
    resize = model.resize_token_embeddings
    model.resize_token_embeddings = lambda *sizes, **options: resize(*sizes, **options | {"mean_resizing": False})
    processor_class = transformers.AutoProcessor if model_accepts_images(model) else transformers.AutoTokenizer
    return model, processor_class.from_pretrained(name, **kwargs)


def _datasets(script_args: FileScriptArguments, args: SFTConfig, mixture: DatasetMixtureConfig) -> tuple[Any, Any]:
    if names_files(script_args, mixture):
        splits = load_files(script_args, args, "sft")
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


def _write(path: Path, reports: list[LabelReport]) -> None:
    train, *evals = (report.to_dict() for report in reports)
    findings = [finding for report in (train, *evals) for finding in report["findings"]]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(train | {"findings": findings, "eval": evals}, indent=2) + "\n", encoding="utf-8")


def main(argv: list[str]) -> int:
    groups: Any = (FileScriptArguments, _CheckConfig, ModelConfig, DatasetMixtureConfig)
    parser = TrlParser(groups, prog="trl check-labels")
    try:
        script_args, args, model_args, mixture, rest = parser.parse_args_and_config(
            argv, return_remaining_strings=True
        )
        if rest:
            sys.stderr.write(escape(f"Ignored, since `trl sft` would pass them to its launcher: {rest}") + "\n")
        if model_args.model_name_or_path is None:
            raise ValueError("There is no model. Give --model_name_or_path; its weights are not loaded.")
        train_dataset, eval_dataset = _datasets(script_args, args, mixture)
        model, processor = _weightless_model(model_args, args)
        with tempfile.TemporaryDirectory() as args.output_dir:
            trainer = _WeightlessTrainer(model, args, None, train_dataset, eval_dataset, processor)
            reports = trainer._label_checker.show_all()
        if args.report_json:
            _write(Path(args.report_json), reports)
    except (OSError, ValueError, TemplateError) as error:
        sys.stderr.write("\n".join(map(escape, f"error: {error}".splitlines())) + "\n")
        return 1
    return int(any(report.errors for report in reports))
