import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch

from examples import dpo_qwen2_vl
from tests.support.tiny_checkpoints import VISION_MODELS, checkpoint, image, logged


@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_the_custom_collator_example_learns(model_type, tmp_path):
    options = ["--output_dir", str(tmp_path), "--max_steps", "6", "--learning_rate", "1e-3"]
    trainer = dpo_qwen2_vl.main([checkpoint(model_type), *options])
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=0.02) and losses[-1] < losses[0] - 0.01
    assert (tmp_path / "model.safetensors").exists()


def test_the_config_for_qwen2_5_vl_7b_takes_a_tiny_one_from_photos_to_scores(tmp_path):
    for number in range(8):
        (tmp_path / f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        image(seed=number).save(tmp_path / f"photos/{number % 2}/{number}.png")
    root, path = Path(__file__).parents[2], f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {"MODEL": checkpoint("qwen2_5_vl"), "CONFIG": "examples/sign_digits_7b.yaml", "OUT": str(tmp_path)}
    settings |= {"TEST": "4", "ROWS": "4", "EPOCHS": "2", "STAGES": "", "PATH": path}
    subprocess.run(
        ["bash", "examples/sign_digits.sh", tmp_path / "photos"], cwd=root, env=os.environ | settings, check=True
    )

    weights = safetensors.torch.load_file(tmp_path / "sft/adapter_model.safetensors")
    assert all(weight.any() and "visual" not in name for name, weight in weights.items())
    rows = map(json.loads, (tmp_path / "sft/test/rows.jsonl").read_text().splitlines())
    assert sorted(row["reference"] for row in rows) == ["0", "0", "1", "1"]
