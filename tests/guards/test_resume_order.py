import pytest
import torch
from datasets import Dataset

import trl


def reward(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_run_that_is_resumed_in_its_second_epoch(tmp_path, name):
    dataset = Dataset.from_list([{"prompt": f"Row {number}"} for number in range(4)])
    options = {"bf16": False, "report_to": "none", "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    options |= {"num_generations": 2, "max_completion_length": 3, "max_steps": 9, "save_steps": 6}
    weights = []
    for checkpoint in (None, str(tmp_path / "checkpoint-6")):
        args = getattr(trl, f"{name}Config")(tmp_path, **options)
        model = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"
        trainer = getattr(trl, f"{name}Trainer")(model, reward, args=args, train_dataset=dataset)
        trainer.train(checkpoint)
        weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()))
    assert torch.equal(*weights)
