"""Run a trainer's steps in passes: always with `max_tokens_per_pass`, and otherwise once memory has run out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trl.trainer.utils import use_adapter

from ..common.isolation import swapped
from ..common.wrapping import Function, around
from ..compute.passes.calls import CallRows, CannotSplit, OnHost, Recorder, Replayer
from ..compute.passes.inference import inference_of
from ..compute.passes.running import Switches
from ..compute.passes.step import MicroBatch, Policy
from ..compute.sharing.host import moved
from ..compute.sharing.parts import plain
from ..compute.sharing.planning import PIXELS


if TYPE_CHECKING:
    from .steps import StepHooks


# The losses in which a row's gradient is known to depend on no other row's outputs. A test holds each to that.
SEPARABLE_LOSSES = {
    "SFT": "nll dft".split(),
    "DPO": "sigmoid sigmoid_norm hinge ipo exo_pair nca_pair robust bco_pair sppo_hard apo_zero apo_down discopop sft udpo".split(),
    "KTO": "kto apo_zero_unpaired".split(),
    "GRPO": "grpo bnpo dr_grpo dapo cispo sapo vespo luspo".split(),
}


def loss_obstacle(trainer: "StepHooks") -> str | None:
    """Say why a row's loss may depend on the other rows of its micro-batch, if it may."""
    args = trainer.args
    for name in ("compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"):
        method = getattr(trainer, name, None)
        if method is not None and not method.__module__.startswith("trl.trainer."):
            return f"`{name}` is overridden, so a row's loss may depend on the other rows of its micro-batch"
    if getattr(trainer, "aux_loss_enabled", False):
        return "the router's loss depends on which rows share a micro-batch, unless `router_aux_loss_coef=0`"
    own = getattr(args, "loss_type", None) or []
    for loss_type in [own] if isinstance(own, str) else own:
        if loss_type not in SEPARABLE_LOSSES.get(trainer._name, ()):
            return f"with `loss_type={loss_type!r}`, a row's gradient may depend on the other rows of its micro-batch"
    if "sft" in getattr(trainer, "loss_types", ()) and args.use_weighting:
        return "`use_weighting` weighs the `sft` loss by the other rows of a micro-batch"
    if getattr(args, "top_entropy_quantile", 1.0) < 1.0 or getattr(args, "use_adaptive_entropy", False):
        return "`top_entropy_quantile` and `use_adaptive_entropy` depend on which rows share a micro-batch"
    if trainer.label_smoother is not None or callable(trainer.compute_loss_func):
        return "`label_smoothing_factor` and `compute_loss_func` need the logits of a whole micro-batch"
    return None


def _offloading(trainer: "StepHooks") -> AbstractContextManager[None]:
    """Good for one pass."""
    return getattr(trainer, "maybe_activation_offload_context", nullcontext())


@dataclass
class TrainerObjective:
    """A trainer's loss, as a `Step` needs it. `training_step` is that of `Trainer`."""

    trainer: "StepHooks"
    training_step: Callable[..., Tensor]
    num_items_in_batch: Tensor | int | None
    switches: Switches

    def __post_init__(self) -> None:
        self.compute_loss = self.trainer.compute_loss

    def loss(
        self, batch: MicroBatch, policy: Policy, reference: Policy | None = None, with_metrics: bool = True
    ) -> Tensor:
        # While calls are recorded or replayed, what the loss does to the model is in vain, so it gets an empty one
        stand_in = {} if reference is None else {"ref_model": reference, "model": nn.Module()}
        with swapped(self.trainer, _trl_loss_only=not with_metrics, **stand_in):
            return self.compute_loss(policy, batch, num_items_in_batch=self.num_items_in_batch)

    def backward(self, loss: Callable[[], Tensor]) -> Tensor:
        with (
            swapped(self.trainer, compute_loss=lambda *_, **__: loss(), _prepare_inputs=dict),
            _offloading(self.trainer),
        ):
            return self.training_step(nn.Module(), {}, self.num_items_in_batch)

    def units(self, batch: MicroBatch, size: int) -> list[list[int]]:
        if "advantages" in batch:
            # RLOO has its KL term in the rewards
            has_other_terms = "ref_per_token_logps" in batch or getattr(self.trainer, "_entropy_bonus_enabled", False)
            has_gradient = batch["advantages"].reshape(size, -1).ne(0).any(1) | has_other_terms
            return has_gradient.nonzero().tolist()
        if self.trainer._name in ("DPO", "Reward"):
            return [[row, row + size // 2] for row in range(size // 2)]
        return [[row] for row in range(size)]

    @contextmanager
    def reference(self) -> Iterator[nn.Module]:
        if self.trainer.ref_model is not None:
            yield self.trainer.ref_model
            return
        model = self.trainer.model
        name = "ref" if "ref" in model.peft_config else None
        is_lora = model.active_peft_config.peft_type == "LORA"
        with self.switches.using_lora(name) if is_lora else use_adapter(model, name):
            yield model

    def needs_every_row(self) -> bool:
        return self.trainer._name not in ("GRPO", "RLOO") or self.trainer.args.logging_strategy != "no"


def is_fixed_reference(trainer: "StepHooks", model: nn.Module) -> bool:
    """Whether `model` is now DPO's or KTO's reference, and will give the same for rows that may come again."""
    args = trainer.args
    if trainer._name not in ("DPO", "KTO") or not args.max_tokens_per_pass or not trainer.is_in_train:
        return False
    if (
        args.sync_ref_model
        or not args.disable_dropout
        or (trainer.state.num_train_epochs < 2 and trainer.model.training)
    ):
        return False
    if trainer.ref_model is not None:
        return plain(model) is plain(trainer.ref_model)
    layers = trainer._trl_passes.switches(trainer.model_wrapped).adapters if trainer._trl_passes else []
    return any(layer.disable_adapters or layer.active_adapters == ["ref"] for layer in layers[:1])


def probe_forward(trainer: "StepHooks", inputs: dict[str, Tensor]) -> Tensor:
    inputs = moved(inputs, trainer.args.device)
    with trainer.accelerator.autocast(), _offloading(trainer):
        if trainer._name == "Reward":
            return trainer.model_wrapped(**inputs, use_cache=False).logits
        return trainer.model_wrapped(**inputs, labels=inputs["input_ids"], fused_lm_head=True).log_probs


def _scoring(trainer: "StepHooks") -> AbstractContextManager[None]:
    inference = inference_of(trainer)
    if trainer.args.torch_compile and inference.budget.scoring is None:  # another `forward` would be compiled anew
        return nullcontext()
    others = getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())
    return inference.scoring(trainer.model, *others)


@around
def scores_in_parts(method: Function, trainer: "StepHooks", *args: Any, **kwargs: Any) -> Any:
    """Decorates a trainer's method whose calls of a model without gradients are to stay within memory."""
    with _scoring(trainer):
        return method(trainer, *args, **kwargs)


@around
def scores_together(
    method: Function, trainer: "StepHooks", model: nn.Module | Replayer, *args: Any, **kwargs: Any
) -> Any:
    """Decorates a method that scores rows a micro-batch at a time, so that under a budget all of them share prefixes."""
    inference = inference_of(trainer)
    has_budget = trainer._trl_passes is not None and trainer._trl_passes.can_split and inference.budget.scoring
    if has_budget and isinstance(model, nn.Module) and not torch.is_grad_enabled():
        recorder, rows = Recorder(), None
        with suppress(CannotSplit):
            method(trainer, recorder, *args, **kwargs)
            rows = CallRows(recorder.calls, model)
        if inference.all_can_split(rows is not None) and rows is not None:
            with trainer.accelerator.autocast():
                inference.score(rows, list(range(len(rows))), model, trainer.args.device)
            model = Replayer(rows, recorder.calls)
    return method(trainer, model, *args, **kwargs)


def prepared_batch(trainer: "StepHooks", inputs: Any, pixels_wait: bool) -> MicroBatch:
    """Do what `Trainer.training_step` does before the loss. An online trainer generates here."""
    if callable(getattr(trainer.optimizer, "train", None)):
        trainer.optimizer.train()
    if not (pixels_wait and isinstance(inputs, Mapping)):
        return trainer._prepare_inputs(inputs)
    waiting = {name: OnHost(inputs[name]) for name in PIXELS if isinstance(inputs.get(name), Tensor)}
    return trainer._prepare_inputs({**inputs, **waiting})
