import math

import pytest

from examples import dpo_qwen2_vl
from tests.support.tiny_checkpoints import VISION_MODELS, checkpoint, logged


@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_the_custom_collator_example_learns(model_type, tmp_path):
    options = ["--output_dir", str(tmp_path), "--max_steps", "6", "--learning_rate", "1e-3"]
    trainer = dpo_qwen2_vl.main([checkpoint(model_type), *options])
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=0.02) and losses[-1] < losses[0] - 0.01
    assert (tmp_path / "model.safetensors").exists()
