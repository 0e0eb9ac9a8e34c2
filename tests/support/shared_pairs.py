import random

import pytest
import torch
from datasets import Dataset

from tests.support.tiny_checkpoints import (
    token_logps,
)
from tests.support.trainers import build


LAYERS = ("sliding_attention", "full_attention")

MODELS = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "layer_types": LAYERS},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 5},
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 3.0},
    "gemma3_text": {"head_dim": 8, "sliding_window": 4, "layer_types": LAYERS},
}


def rows_of(lengths, seed=0, tokens=range(10, 250)):  # noqa: B008
    rng = random.Random(seed)
    keys = ("prompt_ids", "chosen_ids", "rejected_ids")
    return [{key: rng.choices(tokens, k=length) for key, length in zip(keys, row, strict=True)} for row in lengths]


ROWS = rows_of([(12, 3, 7), (2, 9, 1), (20, 2, 2), (5, 1, 4)])


def trainer_for(rows=ROWS, model=None, **kwargs):
    options = {"prefix_sharing": True, "max_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd"}
    options |= {"learning_rate": 0.01, "eval_dataset": Dataset.from_list(rows)}
    options |= {"check_dataset_labels": False}  # the rows are random tokens
    return build("dpo", Dataset.from_list(rows), model, **options | kwargs)


def tried(trainer):
    """Get the trial of the models over with, so that it is not among the calls that a test watches."""
    ids = torch.ones(2, 2, dtype=torch.long, device=trainer.args.device)
    for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
        model(input_ids=ids, attention_mask=ids, use_cache=False)
    return trainer


def first_batch(trainer):
    return next(iter(trainer.get_eval_dataloader()))


def assert_equals_plain_model(trainer, plain, rows, tolerance=1e-3):
    """Compare the `sft` loss, its gradients, and the rejected log-probs with one unpadded row at a time."""
    chosen, rejected = (
        [token_logps(plain, {"input_ids": [row["prompt_ids"] + row[key]]}, len(row[key])) for row in rows]
        for key in ("chosen_ids", "rejected_ids")
    )
    (-torch.cat(chosen).mean()).backward()
    batch = first_batch(trainer)
    trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
    with trainer.accelerator.autocast():
        trainer.compute_loss(trainer.model.train(), batch).backward()
    ours, theirs = (
        torch.cat([weight.grad.cpu().flatten() for weight in model.parameters()]) for model in (trainer.model, plain)
    )
    assert (ours - theirs).norm() < tolerance * theirs.norm()
    actual = trainer.compute_ref_log_probs(trainer.ref_model, batch)[1]
    assert actual.tolist() == pytest.approx(
        [logps.sum().item() for logps in rejected], abs=tolerance, rel=tolerance / 5
    )


DELTA_NET = {"layer_types": ("linear_attention", "full_attention"), "head_dim": 8, "linear_num_key_heads": 2}


DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
