"""`trl check-labels`: build the trainer that a training command would build, without weights."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.utils import cached_file

from trl import (
    DatasetMixtureConfig,
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    ModelConfig,
    RewardConfig,
    RewardTrainer,
    RLOOConfig,
    RLOOTrainer,
    SFTConfig,
    SFTTrainer,
)

from ..adapters.loading import is_adapter_folder
from ..adapters.stages import load_processor
from ..checks.labels.report import LabelReport
from ..common.options import option
from ..tokens.render import ProcessingClass
from .data_options import FileParser, FileScriptArguments
from .file_arguments import fits_task, load_splits
from .slips import refuse_unknown


# What a training run needs, and a look at its data does not
_NO_HARDWARE = {
    **dict.fromkeys(["bf16", "fp16", "bf16_full_eval", "fp16_full_eval", "torch_compile", "use_liger_kernel"], False),
    **dict.fromkeys(["push_to_hub", "activation_offloading", "predict_with_generate"], False),
    **dict.fromkeys(["precompute_ref_log_probs", "sync_ref_model", "use_vllm"], False),
    **dict.fromkeys(["generation_metrics", "generation_kwargs", "generation_max_samples"]),
    **dict.fromkeys(["tf32", "deepspeed", "fsdp_config", "parallelism_config", "ddp_backend"]),
    "fsdp": SFTConfig.fsdp,  # the default, whose type depends on the transformers version
    "use_cpu": True,
    "report_to": "none",
    "max_steps": 1,
}


_TRAINERS: dict[str, tuple[Any, Any]] = {
    "sft": (SFTConfig, SFTTrainer),
    "dpo": (DPOConfig, DPOTrainer),
    "reward": (RewardConfig, RewardTrainer),
    "grpo": (GRPOConfig, GRPOTrainer),
    "rloo": (RLOOConfig, RLOOTrainer),
}


@dataclass
class _CheckArguments(FileScriptArguments):
    trainer: str | None = option(
        None,
        "Whose labels to check, and so whose arguments follow. If unset: dpo for pairs, and otherwise sft.",
        choices=list(_TRAINERS),
    )
    reward_funcs: list[str] | None = option(None, "As in `trl grpo`. They are not loaded.")
    reward_model_name_or_path: str | None = option(None, "As in `trl grpo`. It is not loaded.")
    report_json: str | None = option(None, "Write the report to this file, as JSON.")


def _parse(argv: list[str], task: str) -> Any:
    config_class = _TRAINERS[task][0]

    @dataclass
    class Config(config_class):  # type: ignore[misc, valid-type]
        def __post_init__(self) -> None:
            for name in _NO_HARDWARE.keys() & vars(self).keys():
                setattr(self, name, _NO_HARDWARE[name])
            super().__post_init__()

    groups: Any = (_CheckArguments, Config, ModelConfig, DatasetMixtureConfig)
    parser = FileParser(groups, prog="trl check-labels")
    return *parser.parse_args_and_config(argv, return_remaining_strings=True), parser


def _weightless_model(folder: str, revision: str, args: Any, task: str) -> tuple[PreTrainedModel, ProcessingClass]:
    name, init_kwargs = folder, args.model_init_kwargs or {}
    if is_adapter_folder(folder):  # the model is its base, and the tokenizer its own
        name = json.loads(Path(cached_file(folder, "adapter_config.json")).read_bytes())["base_model_name_or_path"]
    revision, args.model_init_kwargs = init_kwargs.get("revision", revision), None
    kwargs = {"revision": revision, "trust_remote_code": args.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(name, **kwargs)
    with torch.device("meta"):
        if task == "reward":
            config.num_labels = 1
            model = transformers.AutoModelForSequenceClassification.from_config(config)
            return model, transformers.AutoTokenizer.from_pretrained(folder, **kwargs)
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
    return model, load_processor(model, folder, **kwargs)


def _write(path: Path, reports: list[LabelReport]) -> None:
    train, *evals = (report.to_dict() for report in reports)
    findings = [finding for report in (train, *evals) for finding in report["findings"]]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(train | {"findings": findings, "eval": evals}, indent=2) + "\n", encoding="utf-8")


def main(argv: list[str]) -> int:
    script_args, args, model_args, mixture, rest, parser = _parse(argv, "sft")
    if (folder := model_args.model_name_or_path) is None:
        raise ValueError("There is no model. Give --model_name_or_path; its weights are not loaded.")
    task = script_args.trainer or ("dpo" if fits_task("dpo", script_args, args, mixture) else "sft")
    if task != "sft":
        script_args, args, model_args, mixture, rest, parser = _parse(argv, task)
    refuse_unknown(parser, rest)
    script_args.reward_funcs = None
    args.output_dir = None  # nothing is written there
    train_dataset, eval_dataset = load_splits(script_args, args, mixture, "grpo" if task == "rloo" else task)
    model, processor = _weightless_model(folder, model_args.model_revision, args, task)

    class Weightless(_TRAINERS[task][1]):  # type: ignore[misc]
        def _move_model_to_device(self, model: Any, device: Any) -> None:
            """The parameters are on the meta device, so there is nothing to move."""

        def create_accelerator_and_postprocess(self) -> None:
            super().create_accelerator_and_postprocess()
            self.accelerator.device_placement = False  # nor for DPO's reference

    with tempfile.TemporaryDirectory() as args.output_dir:
        options = {"train_dataset": train_dataset, "eval_dataset": eval_dataset, "processing_class": processor}
        if task in ("grpo", "rloo"):
            args.beta = 0.0  # so that there is no reference
            options["reward_funcs"] = [lambda **_: []] * len(args.reward_weights or [1])
        trainer = Weightless(model, args=args, **options)
        for findings in trainer._trl_row_findings()[:1]:
            findings.adopt(vars(script_args).get("findings", ()))
        reports = trainer.show_labels()
    if script_args.report_json:
        _write(Path(script_args.report_json), reports)
    return int(any(report.errors for report in reports))
