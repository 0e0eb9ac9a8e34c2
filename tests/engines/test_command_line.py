"""`trl ppo` under ZeRO-3, started by the two launchers that users have."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.launch import free_port
from tests.support.engine_runs import reward_model, weights
from tests.support.tiny_checkpoints import checkpoint, path_with, user


ZERO3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "bf16": {"enabled": "auto"},
}
LAUNCHERS = {
    "torchrun": "--nproc_per_node 2 --deepspeed zero3.json --master_port",
    "accelerate": "--accelerate_config zero3 --num_processes 2 --main_process_port",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ppo_trains_and_saves_a_whole_model(launcher, tmp_path):
    (tmp_path / "zero3.json").write_text(json.dumps(ZERO3))
    rows = [json.dumps({"prompt": user("Why" + "?" * index)}) for index in range(4)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(rows))
    options = f"{LAUNCHERS[launcher]} {free_port()} --dataset_name prompts.jsonl --output_dir out"
    options += " --max_steps 2 --per_device_train_batch_size 2 --response_length 4 --num_ppo_epochs 1 --bf16 true"
    options += " --learning_rate 1e-2 --logging_steps 1 --num_sample_generations 0 --report_to none"
    models = ["--model_name_or_path", checkpoint(), "--reward_model_path", reward_model()]
    command = [Path(sys.executable).with_name("trl"), "ppo", *options.split(), *models]
    environment = os.environ | {
        "PYTHONPATH": path_with(Path(__file__).with_name("on_cpu")),
        "CUDA_VISIBLE_DEVICES": "",
    }
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-6000:]
    assert "a model is loaded again" in result.stderr, "the critic starts from the reward model"

    saved = tmp_path / "out" / "checkpoint-2"
    assert len(list(saved.glob("global_step*/*zero_pp_rank_*_model_states.pt"))) == 2, "a shard for each process"
    first, second = json.loads((saved / "trainer_state.json").read_text())["log_history"][:2]
    assert first["objective/kl"] == 0 != second["objective/kl"]
    before, after = weights(checkpoint()), weights(tmp_path / "out")
    moves = [(after[key].float() - before[key]).abs().max() for key in before]
    assert 5e-3 < max(moves) < 5e-2, "Adam moves a weight by about the learning rate in each step"
