import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.tiny_checkpoints import arguments, checkpoint, load
from trl.experimental.ppo import PPOConfig, PPOTrainer


def test_trains_and_saves(tmp_path):
    policy, tokenizer = load()
    reward, value = (AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1) for _ in range(2))
    dataset = Dataset.from_dict({"input_ids": [[1, 10 + row, 20, 30] for row in range(4)]})
    args = PPOConfig(
        **arguments(per_device_train_batch_size=2, num_train_epochs=1, response_length=4, learning_rate=1e-3)
    )
    trainer = PPOTrainer(args, tokenizer, policy, None, reward, dataset, value, eval_dataset=dataset)
    trainer.train()
    trainer.save_model(str(tmp_path))

    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert trainer.state.global_step == 2
    assert torch.equal(saved.lm_head.weight, policy.lm_head.weight.cpu())
    assert not torch.equal(saved.lm_head.weight, load()[0].lm_head.weight)
