from datasets import Dataset

from trl import SFTConfig, SFTTrainer


def test_a_run_that_has_ended_takes_no_step(tmp_path):
    dataset = Dataset.from_list([{"text": f"Row {number}"} for number in range(32)])
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        args = SFTConfig(tmp_path, bf16=False, report_to="none", max_steps=2)
        trainer = SFTTrainer("trl-internal-testing/tiny-LlamaForCausalLM-3.2", args, train_dataset=dataset)
        assert trainer.train(checkpoint).global_step == 2
