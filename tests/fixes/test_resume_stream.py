import torch
from datasets import Dataset

from trl import SFTConfig, SFTTrainer


def test_a_stream_that_is_resumed_in_its_second_pass(tmp_path):
    stream = Dataset.from_list([{"text": f"Row {number}"} for number in range(8)]).to_iterable_dataset()
    options = {"bf16": False, "report_to": "none", "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    weights = []
    for checkpoint in (None, str(tmp_path / "checkpoint-6")):
        args = SFTConfig(tmp_path, max_steps=9, save_steps=6, **options)
        trainer = SFTTrainer("trl-internal-testing/tiny-LlamaForCausalLM-3.2", args, train_dataset=stream)
        trainer.train(checkpoint)
        weights.append(torch.nn.utils.parameters_to_vector(trainer.model.parameters()))
    assert torch.equal(*weights)
