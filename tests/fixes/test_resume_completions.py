import pytest
import torch
from datasets import Dataset

import trl


def weights(name, folder, dataset, checkpoint=None, **options):
    extra = {}
    if name in ("GRPO", "RLOO"):
        options |= {"num_generations": 2, "max_completion_length": 3}
        extra["reward_funcs"] = lambda completion_ids, **kwargs: [float(sum(ids) % 7) for ids in completion_ids]
    options |= {"bf16": False, "report_to": "none", "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    args = getattr(trl, f"{name}Config")(folder, save_steps=1, **options)
    model = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"
    trainer = getattr(trl, f"{name}Trainer")(model, args=args, train_dataset=dataset, **extra)
    trainer.train(checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters())


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
@pytest.mark.parametrize("options", [{"num_iterations": 2}, {"steps_per_generation": 2}])
def test_a_run_that_is_resumed_between_two_generations(tmp_path, name, options):
    dataset = Dataset.from_list([{"prompt": f"Row {number}"} for number in range(8)])
    unbroken = weights(name, tmp_path, dataset, max_steps=3, **options)
    assert weights(name, tmp_path, dataset, 1, max_steps=3, **options).equal(unbroken)
