"""Look at a model or a dataset during training, and leave no trace."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import MethodType
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, Trainer

from trl.models.utils import unwrap_model_for_generation


T = TypeVar("T")


class RandomState:
    """That of Python, NumPy, the CPU and `device`. Taking it does not wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.of_python, self.of_numpy, self.of_cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self.of_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self.of_python)
        np.random.set_state(self.of_numpy)
        torch.set_rng_state(self.of_cpu)
        if self.of_device is not None:
            torch.get_device_module(self.device).set_rng_state(self.of_device, self.device)


@contextmanager
def forked_rng(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Restore the random state on exit. With `seed`, seed it on entry."""
    state = RandomState(device)
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
    try:
        yield
    finally:
        state.restore()


@contextmanager
def restored_modes(model: nn.Module) -> Iterator[None]:
    """Put each submodule back in the mode, training or evaluation, that it had on entry."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        model.train(modes[0][1])  # a model with Hub kernels picks them here, and those for inference have no backward
        for module, training in modes:
            module.training = training


@contextmanager
def swapped(owner: object, **values: Any) -> Iterator[None]:
    """Give one object other attributes or methods for a while."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


@contextmanager
def all_swapped(owners: Iterable[object], **values: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for owner in owners:
            stack.enter_context(swapped(owner, **values))
        yield


def local_part(weight: Tensor) -> Tensor:
    """The part of a weight that this process holds."""
    weight = getattr(weight, "ds_tensor", weight).detach()
    return weight.to_local() if isinstance(weight, DTensor) else weight


def on_first_process(work: Callable[[], T]) -> T:
    """Do `work` once. Every process gets its result, or its `ValueError`."""
    outcome: list[Any] = [None]
    if PartialState().is_main_process:
        try:
            outcome = [work()]
        except ValueError as error:
            outcome = [error]
    (result,) = broadcast_object_list(outcome)
    if isinstance(result, ValueError):
        raise result
    return result


def stop_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens on which the trained model stops: its own, and the tokenizer's EOS, which `Trainer` adds to them."""
    own = model.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(own if isinstance(own, list | tuple) else [own])]
    return list(dict.fromkeys(token_id for token_id in ids if token_id is not None))


@contextmanager
def _fsdp2_gathered(root: Any, reshard_after_forward: Any) -> Iterator[None]:
    """Keep whole weights in every layer, so that the processes need not generate in step."""
    from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

    # The root sets FSDP up in its first forward pass, which `generate` may not go through
    if not hasattr(root, "start_fsdp"):
        root.start_fsdp = MethodType(lambda self: None, root)
        register_fsdp_forward_method(root, "start_fsdp")
    root.start_fsdp()
    layers = [module for module in root.modules() if isinstance(module, FSDPModule)]
    for layer in layers:
        layer.set_reshard_after_forward(False, recurse=False)
        layer.unshard()
    try:
        yield
    finally:
        for layer in layers:
            layer.reshard()
            layer.set_reshard_after_forward(bool(reshard_after_forward), recurse=False)


def _fsdp_gathered(trainer: Trainer) -> AbstractContextManager[Any]:
    if not trainer.is_fsdp_enabled:
        return nullcontext()
    if trainer.accelerator.is_fsdp2:
        return _fsdp2_gathered(trainer.model_wrapped, trainer.accelerator.state.fsdp_plugin.reshard_after_forward)
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel.summon_full_params(trainer.model_wrapped, recurse=False)


@contextmanager
def _unwrapped(trainer: Trainer | None, gather_deepspeed3_params: bool) -> Iterator[None]:
    if trainer is None or not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        yield
        return
    model, failure = trainer.model_wrapped, None
    with (
        unwrap_model_for_generation(model, trainer.accelerator, gather_deepspeed3_params),
        _fsdp_gathered(trainer),
    ):
        # `unwrap_model_for_generation` restores hooks and checkpointing only if its block does not raise
        try:
            yield
        except BaseException as error:
            failure = error
    if failure is not None:
        raise failure


@contextmanager
def generating(
    trainer: Trainer | None, model: PreTrainedModel, config: GenerationConfig, gather_deepspeed3_params: bool = True
) -> Iterator[None]:
    """
    Get `model`, which is any trainer's model or a part of it, ready to `generate` with `config` and nothing else.

    `generate` fills every setting that its caller left unset from the checkpoint's generation config, so passing a
    config does not keep out the checkpoint's penalties or sampling. That config is set aside for the block.
    """
    owners = [module for module in model.modules() if "generation_config" in vars(module)]
    with torch.no_grad(), restored_modes(model), _unwrapped(trainer, gather_deepspeed3_params):
        model.eval()
        with all_swapped(owners, generation_config=config):
            yield
