"""An update that is not finite is never applied, and such weights are never saved."""

import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from tests.support.resumed_runs import rows_for
from tests.support.trainers import build


def trainer_for(name, folder, **options):
    options = {"max_steps": 4, "per_device_train_batch_size": 2, "save_total_limit": 1, "save_steps": 1} | options
    return build(name, rows_for(name, 8), output_dir=str(folder), save_strategy="steps", **options)


def only_checkpoint(folder):
    (path,) = folder.glob("checkpoint-*")
    assert all(weight.isfinite().all() for weight in load_file(path / "model.safetensors").values())
    return path.name


@pytest.mark.parametrize("budget", [None, 64])
@pytest.mark.parametrize("name", ["sft", "dpo", "reward", "kto", "grpo", "rloo"])
def test_the_run_stops_with_its_last_good_step(tmp_path, name, budget):
    trainer = trainer_for(name, tmp_path, save_steps=100, max_tokens_per_pass=budget)
    weight = trainer.model.model.norm.weight
    weight.register_hook(lambda gradient: gradient * (math.nan if trainer.state.global_step == 2 else 1))
    with pytest.raises(
        FloatingPointError, match="step 3 has the norm nan, and it was not applied. The step had .*rows?"
    ):
        trainer.train()
    assert weight.isfinite().all() and only_checkpoint(tmp_path) == "checkpoint-2"


def test_the_rows_are_named(tmp_path):
    rows = [{"input_ids": [20 + row, 50, 60 + 40 * (row == 5)]} for row in range(8)]
    trainer = build(
        "sft", rows, per_device_train_batch_size=2, train_sampling_strategy="sequential", shuffle_dataset=False
    )
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda module, args, output: output * (math.inf if (args[0] == 100).any() else 1)
    )
    with pytest.raises(FloatingPointError, match=r"2 rows \(4, 5\) of the train dataset"):
        trainer.train()


def test_weights_that_an_update_has_broken_replace_nothing(tmp_path):
    class Breaking(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            model.lm_head.weight.data[3, 3] *= math.inf if state.global_step == 1 else 1

    trainer = trainer_for("sft", tmp_path, callbacks=[Breaking()])
    with pytest.raises(FloatingPointError, match="not finite after step 2"):
        trainer.train()
    with pytest.raises(FloatingPointError, match="were not saved"):
        trainer.save_model()
    assert only_checkpoint(tmp_path) == "checkpoint-1" and not (tmp_path / "model.safetensors").exists()


def test_float16_weights_are_named_as_the_cause(tmp_path):
    with pytest.raises(FloatingPointError, match="float16"):
        trainer_for("sft", tmp_path, model_init_kwargs={"dtype": torch.float16}, optim="adamw_torch").train()
    assert not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_an_infinite_reward(tmp_path, name):
    def harsh(completions, trainer_state, **kwargs):
        return [0.0, -math.inf if trainer_state.global_step == 1 else 1.0]

    with pytest.raises(FloatingPointError, match="In step 2, `harsh` gave the reward -inf for the prompt"):
        trainer_for(name, tmp_path, reward_funcs=harsh).train()
    assert only_checkpoint(tmp_path) == "checkpoint-1"
