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


DATASET = Dataset.from_list([{"prompt": f"Row {number}", "chosen": " yes", "rejected": " no"} for number in range(8)])
OPTIONS = {"max_steps": 3, "beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1}


@pytest.mark.parametrize("name", ["DPO", "KTO", "GRPO", "RLOO"])
def test_the_reference_goes_on_from_where_it_was(tmp_path, name):
    unbroken = weights(name, tmp_path, DATASET, **OPTIONS)
    assert weights(name, tmp_path, DATASET, 2, **OPTIONS).equal(unbroken)


def test_a_checkpoint_without_it_resumes_with_a_warning(tmp_path, caplog):
    weights("DPO", tmp_path, DATASET, **OPTIONS)
    (tmp_path / "checkpoint-2/reference.pt").unlink()
    weights("DPO", tmp_path, DATASET, 2, **OPTIONS)
    assert "the reference model starts again" in caplog.text
