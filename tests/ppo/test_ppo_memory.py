import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from tests.support.tiny_checkpoints import arguments, checkpoint, load, logged, token_logps
from trl.experimental.ppo import PPOConfig, PPOTrainer


def run(peft_config=None):
    """Return the trainer after one update, its rollouts, and how many positions each call of the LM head got."""
    (policy, tokenizer), reference, rows, widths = load(), load()[0], [], []
    for model in (policy, reference):
        model.lm_head.register_forward_pre_hook(lambda module, args: widths.append(args[0].size(1)))

    def reward(input_ids, completion_ids, **kwargs):
        rows.extend(prompt + completion for prompt, completion in zip(input_ids, completion_ids, strict=True))
        return [0.0, 1.0]

    options = {"per_device_train_batch_size": 2, "max_steps": 1, "response_length": 3, "num_ppo_epochs": 1}
    dataset = Dataset.from_dict({"input_ids": [list(range(10, 50)), list(range(60, 90))]})
    value = AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1)
    args = PPOConfig(**arguments(**options, learning_rate=1e-2))
    trainer = PPOTrainer(
        args, tokenizer, policy, reference, None, dataset, value, peft_config=peft_config, reward_funcs=reward
    )
    trainer.train()
    return trainer, rows, widths


def test_only_sampling_builds_logits():
    trainer, rows, widths = run()
    assert widths == [1, 1, 1]
    model = load()[0]
    logps = [token_logps(model, {"input_ids": [row]}, 3, temperature=0.7).sum().item() for row in rows]
    logits = torch.cat([model(torch.tensor([row])).logits[0, -4:-1] for row in rows]) / 0.7
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    assert logged(trainer, "objective/entropy") == pytest.approx([-sum(logps) / 2], abs=1e-3)
    assert logged(trainer, "policy/entropy_avg") == pytest.approx([entropy], abs=1e-3)


def test_an_adapter_on_the_head_still_trains():
    trainer, _, widths = run(pytest.importorskip("peft").LoraConfig(target_modules=["lm_head"], task_type="CAUSAL_LM"))
    assert max(widths) == 4 and trainer.policy_model.lm_head.lora_B["default"].weight.any()
