"""What all trainers that run in passes share: setting a model up, measuring a budget, and explaining a failure."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import DynamoBackend, is_peft_model
from datasets import Dataset
from packaging.version import Version
from torch import Tensor, nn
from transformers import PreTrainedModel, ProcessorMixin, Trainer

from ..common.escaping import warn
from ..common.isolation import forked_rng
from ..compute.keeping import keeping_images
from ..compute.layers import fast_layers
from ..compute.passes.auto import Probe
from ..compute.passes.cutting import is_out_of_memory
from ..compute.passes.failures import longest_row, too_long, what_to_lower
from ..compute.passes.inference import inference_of
from ..compute.passes.processes import Processes, is_sharded
from ..compute.passes.running import Passes, RowTooLong
from ..data.media.lockstep import keep_in_step
from .base import whole_dataset


Forward = Callable[[Trainer, dict[str, Tensor]], Tensor]  # runs a trainer's wrapped model, as `Probe` says

_SURE_TO_FIT = 1024  # tokens of a row: a run that lacks the memory for these fails in its first steps anyway
_FOR_THE_LOSS = ("label", "shift_labels", "completion_mask", "margin", "ref_", "KL_")


def _touch_experts(block: Any, args: Any, output: Any) -> Any:
    """Add zero times each expert's weights. ZeRO-3 has gathered them only if the block is one of its leaf modules."""
    weights = [weight for weight in block.experts.parameters() if weight.requires_grad and weight.numel()]
    if not weights or not torch.is_grad_enabled():
        return output
    zero = 0 * torch.stack([weight.sum(dtype=torch.float32) for weight in weights]).sum()
    first = output if isinstance(output, Tensor) else output[0]
    first = first + zero.to(first.dtype)
    return first if isinstance(output, Tensor) else (first, *output[1:])


def touch_all_weights(trainer: Trainer, *models: nn.Module | None) -> None:
    """
    Under DeepSpeed or FSDP, make every pass give a gradient to weights that its rows do not use.

    A batch may have no image, or route no token to an expert, where another process's or an earlier pass's has.
    """
    is_deepspeed = trainer.is_deepspeed_enabled
    if not (is_deepspeed or (trainer.is_fsdp_enabled and trainer.accelerator.num_processes > 1)):
        return
    for model in (model for model in models if model is not None):
        if isinstance(trainer.processing_class, ProcessorMixin):
            keep_in_step(model, trainer.processing_class, in_every_pass=is_deepspeed)
        for block in model.modules() if is_deepspeed else ():
            # From transformers 5 on, most models hold all their experts in one tensor, which every token touches
            has_list = isinstance(getattr(block, "experts", None), nn.ModuleList)
            if has_list and _touch_experts not in block._forward_hooks.values():
                block.register_forward_hook(_touch_experts, prepend=True)


def with_fast_layers(trainer: Trainer) -> ExitStack:
    """A compiler fuses them itself, and an engine gathers a layer's weights only if it is called."""
    args, stack = trainer.args, ExitStack()
    has_engine = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or is_sharded(trainer) or args.n_gpu > 1
    if has_engine or trainer.accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
        return stack
    reference = getattr(trainer, "ref_model", None)
    for model in filter(None, (trainer.model, reference)):
        stack.enter_context(fast_layers(model, fuses_norms=bool(args.max_tokens_per_pass)))
    if args.max_tokens_per_pass:
        fixed = None if getattr(args, "sync_ref_model", False) else reference
        for model in filter(None, (trainer._trl_policy, getattr(trainer, "value_model", None), fixed)):
            stack.enter_context(keeping_images(model, inference_of(trainer).kept))
    return stack


def _general_obstacle(trainer: Trainer, policy: PreTrainedModel) -> str | None:
    args = trainer.args
    if any(word in args.optim for word in ("layerwise", "lomo")):
        return f"`optim={args.optim.value!r}` steps within each backward pass"
    if getattr(trainer, "padding_free", False) or getattr(args, "packing", False):
        return "`packing` and `padding_free` join a micro-batch's rows into one"
    if args.neftune_noise_alpha is not None:
        return "NEFTune scales its noise by a micro-batch's padded length"
    if is_peft_model(policy) and policy.active_peft_config.is_prompt_learning:
        return "the adapter adds virtual tokens"
    parallelism = trainer.accelerator.parallelism_config
    if parallelism and (parallelism.cp_enabled or parallelism.sp_enabled):
        return "context and sequence parallelism cut a micro-batch up themselves"
    if trainer.is_deepspeed_enabled and args.gradient_accumulation_steps == 1:
        import deepspeed

        plugin = trainer.accelerator.state.deepspeed_plugin
        offloads = plugin.hf_ds_config.get_value("zero_optimization.offload_optimizer.device", "none") != "none"
        if offloads and plugin.zero_stage < 3 and Version(deepspeed.__version__) < Version("0.19.0"):
            return "DeepSpeed before 0.19.0 keeps only the last pass with `offload_optimizer` and no accumulation"
    return None


def passes_for(trainer: Trainer, policy: PreTrainedModel, obstacle: str | None = None) -> Passes:
    """`obstacle` says why the trainer's loss cannot be split, if it cannot."""
    passes = Passes(Processes(trainer), inference_of(trainer))
    passes.obstacle = obstacle or _general_obstacle(trainer, policy)
    passes.can_split = passes.obstacle is None
    if passes.obstacle and trainer.args.max_tokens_per_pass == "auto":
        warn(f"Each micro-batch runs whole, since {passes.obstacle}.")
    elif passes.obstacle and trainer.args.max_tokens_per_pass:
        raise ValueError(f"`max_tokens_per_pass` would not be exact: {passes.obstacle}. Leave it unset.")
    return passes


def _longest_inputs(trainer: Trainer, probe: Probe, number: int, copies: int = 1) -> dict[str, Tensor]:
    """Return the model's inputs for a row of the train dataset, with a completion of full length if it is a prompt."""
    dataset = trainer.train_dataset.select([number] * copies)
    new_tokens = getattr(trainer.args, "response_length", None) or getattr(trainer.args, "max_completion_length", 0)
    if not hasattr(trainer.args, "max_length"):
        (row,) = dataset.select_columns([name for name in ("input_ids", "prompt") if name in dataset.column_names])
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        prompt = row.get("input_ids") or tokenizer.encode(str(row.get("prompt", "")))
        return probe.text(len(prompt) + (new_tokens or 0))
    with forked_rng(trainer.args.device):
        batch = trainer.data_collator(list(trainer._remove_unused_columns(dataset)))
    return {name: value for name, value in batch.items() if not name.startswith(_FOR_THE_LOSS)}


def _probe(trainer: Trainer, forward: Forward) -> Probe:
    policy = getattr(trainer, "policy_model", trainer.model)
    return Probe(trainer._trl_passes, trainer.model_wrapped, policy, partial(forward, trainer))


def choose_budget(trainer: Trainer, forward: Forward) -> None:
    """Measure a budget, if that was asked for and no checkpoint has brought one."""
    passes, args, dataset = trainer._trl_passes, trainer.args, trainer.train_dataset
    if args.max_tokens_per_pass != "auto" or passes.budget.training or passes.is_measured or not passes.can_split:
        return
    probe, inputs = _probe(trainer, forward), {}
    if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
        inputs = _longest_inputs(trainer, probe, longest_row(dataset))
    longest = inputs if "attention_mask" in inputs else None
    probe.choose_budget(trainer.optimizer, longest, args.per_device_train_batch_size)
    passes.is_measured = True


def try_longest_row(trainer: Trainer, forward: Forward) -> None:
    """Where no step can be run again, and no `max_length` bounds the rows, fail before the first step if at all."""
    args, dataset = trainer.args, trainer.train_dataset
    steps_in_backward = any(word in args.optim for word in ("layerwise", "lomo"))
    if getattr(args, "max_length", 0) is not None or args.max_tokens_per_pass or steps_in_backward:
        return
    if isinstance(dataset, Dataset) and dataset.format["type"] != "custom":
        probe = _probe(trainer, forward)
        inputs = _longest_inputs(trainer, probe, longest_row(dataset), args.per_device_train_batch_size)
        if "input_ids" in inputs and inputs["input_ids"].numel() > _SURE_TO_FIT * args.per_device_train_batch_size:
            probe.try_batch(inputs)


def _name_long_row(trainer: Trainer, failure: RowTooLong, forward: Forward) -> None:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    cuts_rows = hasattr(trainer.args, "max_length")
    setting = "`max_length={}`" if cuts_rows else "a shorter limit for the completions, or shorten the prompts"
    fitting = _probe(trainer, forward).longest_that_fits(failure)
    failure.args = (too_long(failure, fitting, whole_dataset(trainer, trainer.train_dataset), tokenizer, setting),)


@contextmanager
def training_in_passes(trainer: Trainer, forward: Forward) -> Iterator[None]:
    """The context of a training loop. It adds the cause and the remedy to any lack of memory that ends it."""
    passes = trainer._trl_passes
    try:
        with with_fast_layers(trainer):
            yield
    except RowTooLong as failure:
        _name_long_row(trainer, failure, forward)
        raise
    except RuntimeError as error:
        if is_out_of_memory(error) and not getattr(error, "__notes__", None):
            error.add_note(what_to_lower(passes))
        raise
    finally:
        passes.forget_model()
