"""KTO's KL batch has the prompts of its main batch. Where that pays, score the two in one pass."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...prefix_sharing.media import CannotPack
from ...prefix_sharing.planning import MEDIA, Packer, Plan, packable
from ...prefix_sharing.support import packer_of
from .sharing import SharingHooks


_JOINT_PLANS = WeakIdKeyDictionary()  # by `KL_input_ids`; `None` where joining does not pay


def _kl_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: batch.get(f"KL_{key}", value) for key, value in packable(batch).items()}


def _stacked(first: Tensor, second: Tensor, padding: int = 0) -> Tensor:
    width = max(first.size(-1), second.size(-1))
    return torch.cat([F.pad(part, (0, width - part.size(-1)), value=padding) for part in (first, second)])


def _joint_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    main, kl = packable(batch), _kl_inputs(batch)
    return {key: torch.cat([value] * 2) if key in MEDIA else _stacked(value, kl[key]) for key, value in main.items()}


@dataclass
class _Plans:
    main: Plan
    kl: Plan
    joint: Plan | None

    def attach(self, batch: Mapping[str, Any]) -> None:
        self.main.attach(batch)
        self.kl.attach(_kl_inputs(batch))
        _JOINT_PLANS[batch["KL_input_ids"]] = self.joint


def _plan(packer: Packer, batch: Mapping[str, Any]) -> Plan | _Plans:
    main = packer.plan_batch(batch)
    if "KL_input_ids" not in batch or "position_ids" in batch:
        return main
    kl, joint = packer.plan(_kl_inputs(batch)), packer.plan(_joint_inputs(batch))
    # Once joined, the KL answers go through the backward pass too, which makes them about four times as dear
    is_faster = 4 * (joint.size - main.size) < kl.size
    is_smaller = joint.size <= batch["input_ids"].numel()
    return _Plans(main, kl, joint if is_faster and is_smaller else None)


class KTOSharingHooks(SharingHooks):
    aux_loss_enabled: bool
    _compute_kl_logps: Callable[..., Tensor | None]

    def _planner(self, packer: Packer) -> Callable[..., Any]:
        return partial(_plan, packer)

    def _joint_plan(self, batch: Mapping[str, Any]) -> Plan | None:
        packer = packer_of(self.model)
        if packer is None or "KL_input_ids" not in batch or self.aux_loss_enabled:
            return None  # a router's loss is on the main batch alone
        is_planned = packer.known(packable(batch)) and packer.known(_kl_inputs(batch))
        if not is_planned or batch["KL_input_ids"] not in _JOINT_PLANS:
            _JOINT_PLANS[batch["KL_input_ids"]] = None
            with suppress(CannotPack):
                _plan(packer, batch).attach(batch)
        plan = _JOINT_PLANS[batch["KL_input_ids"]]
        if self.accelerator.num_processes > 1:  # sharded weights need the same number of passes in every process
            declines = torch.tensor(int(plan is None), device=self.accelerator.device)
            return None if self.accelerator.reduce(declines).item() else plan
        return plan

    def _score_with_kl(
        self, model: Any, batch: Mapping[str, Any], model_kwargs: dict[str, Any], labels: Tensor
    ) -> tuple[Any, Tensor | None]:
        """Return the model's outputs on the main batch, and the log-probability of each KL answer."""
        plan = self._joint_plan(batch)
        if plan is None or model_kwargs.keys() - packable(batch).keys() - {"use_cache"}:
            kl_logps = self._compute_kl_logps(model, batch)
            return model(**model_kwargs, labels=labels, fused_lm_head=True), kl_logps
        inputs = _joint_inputs(batch)
        plan.attach(inputs)
        kl_labels = batch["KL_input_ids"].masked_fill(batch["KL_completion_mask"] == 0, -100)
        joint = model(**inputs, labels=_stacked(labels, kl_labels, -100), fused_lm_head=True)
        rows, length = labels.shape
        per_token = {key: value[:rows, : length - 1] for key, value in joint.items() if value.ndim > 1}
        return type(joint)(**per_token), joint.log_probs[rows:].sum(-1).detach()
