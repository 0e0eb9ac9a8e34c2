"""Continuous batching leaves the weights that are trained in their precision."""

import pytest
import torch

from tests.trainers import build


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_float32_weights_stay_float32(name):
    options = {"use_transformers_continuous_batching": True, "bf16": True, "max_steps": 2}
    options["transformers_continuous_batching_config"] = {"num_blocks": 16, "max_batch_tokens": 64}
    trainer = build(name, [{"prompt": "Why?"}, {"prompt": "Who?"}], **options)
    assert trainer.train().global_step == 2
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}
