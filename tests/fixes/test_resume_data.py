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


@pytest.mark.parametrize("name, is_stream", [("SFT", True), ("GRPO", False), ("RLOO", False)])
def test_a_run_that_is_resumed_in_its_second_pass(tmp_path, name, is_stream):
    rows = [{"prompt": f"Row {number}", "completion": f" is {number}"} for number in range(8 if is_stream else 4)]
    dataset = Dataset.from_list(rows).to_iterable_dataset() if is_stream else Dataset.from_list(rows)
    unbroken = weights(name, tmp_path, dataset, max_steps=9)
    assert weights(name, tmp_path, dataset, 6, max_steps=9).equal(unbroken)


def test_a_run_that_has_ended_stays_as_it_is(tmp_path):
    dataset = Dataset.from_list([{"text": f"Row {number}"} for number in range(8)])
    unbroken = weights("SFT", tmp_path, dataset, max_steps=2)
    assert weights("SFT", tmp_path, dataset, 2, max_steps=2).equal(unbroken)
