"""Scoring keeps to a budget, and gives the results of the whole batch."""

import pytest
import torch
from datasets import Dataset

from tests.support.small_device import small_device
from tests.support.trainers import build


pytestmark = pytest.mark.quick


PROMPTS = [f"{number} " * (number % 5 + 3) for number in range(12)]


@pytest.mark.parametrize("name", ["sft", "dpo", "reward", "kto", "grpo", "rloo"])
def test_evaluation_keeps_to_the_budget(name):
    pair = {"chosen": "Yes.", "rejected": "No."}
    columns = {"sft": {"completion": "Yes."}, "dpo": pair, "reward": pair, "kto": {"completion": "So", "label": True}}
    rows = [{"prompt": prompt} | columns.get(name, {}) for prompt in PROMPTS]
    options = {"eval_dataset": Dataset.from_list(rows), "per_device_eval_batch_size": 12}
    options |= {"precompute_ref_log_probs": True} if name in ("dpo", "kto") else {}
    expected = build(name, rows, **options).evaluate()
    with small_device(48) as failures:
        metrics = build(name, rows, max_tokens_per_pass=40, **options).evaluate()
    assert not failures
    for key in {"eval_loss", "eval_entropy", "eval_reward", "eval_margin"} & expected.keys():
        assert metrics[key] == pytest.approx(expected[key], abs=1e-4)


def test_a_row_that_does_not_fit_alone_is_an_error():
    trainer = build("sft", [{"text": "a"}], eval_dataset=Dataset.from_list([{"text": "a"}, {"text": "b" * 50}]))
    with small_device(30), pytest.raises(torch.OutOfMemoryError) as failure:
        trainer.evaluate()
    assert "A row of 52 tokens does not fit even alone" in failure.value.__notes__[0]
