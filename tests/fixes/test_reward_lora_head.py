import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from trl import RewardConfig, RewardTrainer


peft = pytest.importorskip("peft")

MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
def test_the_head_is_trained_and_saved(tmp_path, task_type):
    dataset = Dataset.from_list([{"chosen": "It is blue.", "rejected": "It is a bright green."}])
    args = RewardConfig(tmp_path, bf16=False, report_to="none", max_steps=2, learning_rate=0.1, use_cpu=True)
    trainer = RewardTrainer(MODEL, args, train_dataset=dataset, peft_config=peft.LoraConfig(task_type=task_type))
    before = trainer.model.score.weight.detach().clone()
    trainer.train()
    trainer.save_model()
    assert not trainer.model.score.weight.equal(before)

    base = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1, dtype=torch.float32)
    loaded, input_ids = peft.PeftModel.from_pretrained(base, tmp_path), torch.arange(10, 20)[None]
    torch.testing.assert_close(loaded(input_ids=input_ids).logits, trainer.model.eval()(input_ids=input_ids).logits)
