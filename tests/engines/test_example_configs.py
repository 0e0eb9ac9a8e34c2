"""The configs for an 8B model train a tiny one, with their precision, quantization and sharding."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.launch import free_port
from tests.support.engine_runs import weights
from tests.support.tiny_checkpoints import checkpoint, path_with


@pytest.mark.parametrize("config, processes", [("qlora", 1), ("eight_gpus", 2)])
def test_a_stage_goes_on_from_sft(config, processes, tmp_path):
    (tmp_path / "train.csv").write_text("text,category\n" + "".join(f"Why {at}?,{'ab'[at % 2]}\n" for at in range(8)))
    on_cpu = {"PYTHONPATH": path_with(Path(__file__).with_name("on_cpu")), "CUDA_VISIBLE_DEVICES": ""}

    def train(command, model, flags):
        flags += (
            f" --config examples/8b/{config}.yaml --dataset_name {tmp_path}/train.csv --model_name_or_path {model}"
        )
        flags += (
            f" --output_dir {tmp_path}/{command} --max_steps 2 --per_device_train_batch_size 2 --learning_rate 1e-2"
        )
        flags += f" --nproc_per_node {processes} --master_port {free_port()}" if processes > 1 else " --use_cpu"
        words = [Path(sys.executable).with_name("trl"), command, *flags.split()]
        result = subprocess.run(
            words, cwd=Path(__file__).parents[2], env=os.environ | on_cpu, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr[-6000:]
        return weights(tmp_path / command)

    first = train("sft", checkpoint(), "--use_peft --lora_target_modules all-linear --prefix_sharing")
    assert all(value.abs().max() > 0 for value in first.values())
    assert len(list(tmp_path.glob("sft/checkpoint-2/global_step*/*_optim_states.pt"))) == 2 * (processes > 1)
    (tmp_path / "rewards.py").write_text("def first(completion_ids, **_): return [ids[0] for ids in completion_ids]")
    flags = f"--reward_funcs exact_match {tmp_path}/rewards.py:first --response_length 4 --num_sample_generations 0 --logging_steps 1"
    second = train("ppo", tmp_path / "sft", flags)
    assert second.keys() == first.keys() and any(not second[name].equal(first[name]) for name in first)
    log = json.loads((tmp_path / "ppo/checkpoint-2/trainer_state.json").read_text())["log_history"]
    assert log[0]["objective/kl"] == 0
