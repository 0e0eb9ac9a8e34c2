import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset

from tests.support.tiny_checkpoints import EOS, arguments, checkpoint, load, logged, token_logps
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer


ROWS = [
    {"prompt": "A long question, " * 3, "chosen": "yes", "rejected": "never"},
    {"prompt": "Short?", "chosen": "maybe so", "rejected": "no"},
]


def plain_logps(model, tokenizer, row, key):
    return token_logps(model, tokenizer([row["prompt"] + row[key] + EOS]), len(row[key]) + 1)


def assert_sgd_step(trained, plain, loss):
    loss.backward()
    for after, before in zip(trained.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(after.cpu(), before - before.grad, atol=1e-4, rtol=1e-3)


def test_dpo_step_equals_full_logits():
    args = DPOConfig(**arguments(max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0))
    trainer = DPOTrainer(checkpoint(), args=args, train_dataset=Dataset.from_list(ROWS))
    trainer.train()
    model, tokenizer = load()
    chosen, rejected = (
        torch.stack([plain_logps(model, tokenizer, row, key).sum() for row in ROWS]) for key in ("chosen", "rejected")
    )
    assert logged(trainer, "logps/chosen") == pytest.approx([chosen.mean().item()], abs=1e-3)
    margin = chosen - rejected
    assert_sgd_step(trainer.model, model, -F.logsigmoid(args.beta * (margin - margin.detach())).mean())


def test_sft_step_equals_full_logits():
    args = SFTConfig(**arguments(max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0))
    dataset = Dataset.from_list([{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS])
    trainer = SFTTrainer(checkpoint(), args=args, train_dataset=dataset)
    output = trainer.train()
    model, tokenizer = load()
    loss = -torch.cat([plain_logps(model, tokenizer, row, "chosen") for row in ROWS]).mean()
    assert output.training_loss == pytest.approx(loss.item(), abs=1e-4)
    assert_sgd_step(trainer.model, model, loss)
