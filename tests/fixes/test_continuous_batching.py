"""Continuous batching leaves the weights that are trained in their precision."""

import pytest
import torch
from datasets import Dataset

import trl


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_float32_weights_stay_float32(tmp_path, name):
    options = {"use_transformers_continuous_batching": True, "bf16": True, "max_steps": 2}
    options["transformers_continuous_batching_config"] = {"num_blocks": 16, "max_batch_tokens": 64}
    options |= {"use_cpu": not torch.cuda.is_available(), "report_to": "none", "save_strategy": "no"}
    trainer = getattr(trl, f"{name}Trainer")(
        "trl-internal-testing/tiny-LlamaForCausalLM-3.2",
        reward_funcs=lambda completion_ids, **kwargs: [float(sum(ids) % 2) for ids in completion_ids],
        args=getattr(trl, f"{name}Config")(tmp_path, max_completion_length=4, **options),
        train_dataset=Dataset.from_list([{"prompt": "Why?"}, {"prompt": "Who?"}] * 2),
    )
    assert trainer.train().global_step == 2
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}
