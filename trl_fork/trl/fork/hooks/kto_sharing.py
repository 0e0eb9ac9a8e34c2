"""KTO's KL batch has the prompts of its main batch. Where that pays, score the two in one pass."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, Trainer

from ..compute.sharing.host import moved, original
from ..compute.sharing.media import CannotPack
from ..compute.sharing.planning import MEDIA, Packer, packable
from ..compute.sharing.support import sharing_of


def _kl_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: batch.get(f"KL_{key}", value) for key, value in packable(batch).items()}


def _stacked(first: Tensor, second: Tensor, padding: int = 0) -> Tensor:
    width = max(first.size(-1), second.size(-1))
    return torch.cat([F.pad(part, (0, width - part.size(-1)), value=padding) for part in (first, second)])


def _joint_inputs(batch: Mapping[str, Any]) -> dict[str, Any]:
    batch = {key: original(value) for key, value in batch.items()}
    main, kl = packable(batch), _kl_inputs(batch)
    return {key: torch.cat([value] * 2) if key in MEDIA else _stacked(value, kl[key]) for key, value in main.items()}


def _pays_to_join(packer: Packer, batch: Mapping[str, Any]) -> bool:
    try:
        main, kl, joint = (packer.plan_batch(part).size for part in (batch, _kl_inputs(batch), _joint_inputs(batch)))
    except CannotPack:
        return False
    # Once joined, the KL answers go through the backward pass too, which makes them about four times as dear
    is_faster = 4 * (joint - main) < kl
    return is_faster and joint <= batch["input_ids"].numel()


def _joins(trainer: Trainer, model: PreTrainedModel, batch: Mapping[str, Any]) -> bool:
    sharing = sharing_of(model)
    if sharing is None or "KL_input_ids" not in batch or trainer.aux_loss_enabled:
        return False  # a router's loss is on the main batch alone
    pays = "position_ids" not in batch and _pays_to_join(sharing.packer, batch)
    if trainer.accelerator.num_processes > 1:  # sharded weights need the same number of passes in every process
        declines = torch.tensor(int(not pays), device=trainer.accelerator.device)
        return not trainer.accelerator.reduce(declines).item()
    return pays


def score_with_kl(
    trainer: Trainer, model: PreTrainedModel, batch: Mapping[str, Any], model_kwargs: dict[str, Any], labels: Tensor
) -> tuple[Any, Tensor | None]:
    """Return the model's outputs on the main batch, and the log-probability of each KL answer."""
    if not _joins(trainer, model, batch) or model_kwargs.keys() - packable(batch).keys() - {"use_cache"}:
        kl_logps = trainer._compute_kl_logps(model, batch)
        return model(**model_kwargs, labels=labels, fused_lm_head=True), kl_logps
    inputs = moved(_joint_inputs(batch), labels.device)
    kl_labels = batch["KL_input_ids"].masked_fill(batch["KL_completion_mask"] == 0, -100)
    joint = model(**inputs, labels=_stacked(labels, kl_labels, -100), fused_lm_head=True)
    rows, length = labels.shape
    per_token = {key: value[:rows, : length - 1] for key, value in joint.items() if value.ndim > 1}
    return type(joint)(**per_token), joint.log_probs[rows:].sum(-1).detach()
