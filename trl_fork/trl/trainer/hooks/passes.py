"""Add `max_tokens_per_pass` to a trainer."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ...prefix_sharing.parts import plain
from ...prefix_sharing.support import sharing_of
from ..passes import Step
from .sharing import SharingHooks


def _obstacle(trainer: Any) -> str | None:
    args = trainer.args
    for name in ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"):
        method = getattr(trainer, name, None)
        if method is not None and not method.__module__.startswith("trl.trainer."):
            return f"`{name}` is overridden, so a row's loss may depend on the rows that it meets"
    if getattr(trainer, "aux_loss_enabled", False):
        return "the router's loss depends on which rows meet, unless `router_aux_loss_coef=0`"
    if {"aot", "aot_unpaired"} & set(getattr(trainer, "loss_types", ())):
        return "the `aot` losses sort the rows that meet"
    if "sft" in getattr(trainer, "loss_types", ()) and args.use_weighting:
        return "`use_weighting` weighs the `sft` loss by the rows that meet"
    if getattr(args, "top_entropy_quantile", 1.0) < 1.0 or getattr(args, "use_adaptive_entropy", False):
        return "`top_entropy_quantile` and `use_adaptive_entropy` depend on which rows meet"
    if trainer.label_smoother is not None or callable(trainer.compute_loss_func):
        return "`label_smoothing_factor` and `compute_loss_func` need the logits of a whole batch"
    return None


@contextmanager
def _checkpointing(model: Any) -> Iterator[None]:
    word = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"  # transformers 5.23
    if getattr(model, f"is_{word}_checkpointing") or not model.supports_gradient_checkpointing:
        yield
        return
    getattr(model, f"{word}_checkpointing_enable")({"use_reentrant": False})
    try:
        yield
    finally:
        getattr(model, f"{word}_checkpointing_disable")()
        model.disable_input_require_grads()


class PassHooks(SharingHooks):
    """Puts off a step's micro-batches until the last has come. No weight changes before that."""

    _waiting: list[Any]

    def _units(self, batch: Any, size: int) -> list[list[int]]:
        """Which of a micro-batch's `size` sequences need a gradient, with those together whose loss is one."""
        if "advantages" in batch:
            # RLOO has its KL term in the rewards
            has_other_terms = "ref_per_token_logps" in batch or getattr(self, "_entropy_bonus_enabled", False)
            has_gradient = batch["advantages"].reshape(size, -1).ne(0).any(1) | has_other_terms
            return has_gradient.nonzero().tolist()
        if getattr(self, "_name", None) in ("DPO", "Reward"):
            return [[row, row + size // 2] for row in range(size // 2)]
        return [[row] for row in range(size)]

    def _check_passes(self) -> None:
        if self.args.max_tokens_per_pass and (reason := _obstacle(self)):
            raise ValueError(f"`max_tokens_per_pass` would not be exact: {reason}. Use `prefix_sharing` alone.")

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._waiting = []
        return super().get_batch_samples(*args, **kwargs)

    def _accumulating(self, model: nn.Module, is_last: bool) -> AbstractContextManager[None]:
        self.accelerator.sync_gradients = is_last
        always_syncs = self.is_deepspeed_enabled or self.accelerator.gradient_state.plugin_kwargs.get(
            "sync_each_batch"
        )
        return nullcontext() if is_last or always_syncs else self.accelerator.no_sync(model)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if not getattr(self.args, "max_tokens_per_pass", None) or not self.is_in_train or not sharing_of(model):
            return super().training_step(model, inputs, num_items_in_batch)
        model.train()
        self._waiting.append(self._prepare_inputs(inputs))
        total = torch.zeros((), device=self.args.device)
        if not self.accelerator.sync_gradients:
            return total
        batches, self._waiting = self._waiting, []
        losses = Step(self, model, batches, num_items_in_batch).losses()
        for number, (loss, is_over_budget) in enumerate(losses, 1):
            # `Trainer` scales the loss and runs the backward pass, as its engine needs
            stepper: Any = copy.copy(self)
            stepper.compute_loss, stepper._prepare_inputs = loss, dict
            with (
                self._accumulating(model, is_last=number == len(losses)),
                _checkpointing(plain(model)) if is_over_budget else nullcontext(),
            ):
                total += super(PassHooks, stepper).training_step(model, {}, num_items_in_batch).to(total.device)
        return total
