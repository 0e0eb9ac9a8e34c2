"""Generation in parts gives the results of the whole batch."""

import pytest
import torch
from transformers import GenerationConfig

from tests.support.small_device import small_device
from tests.support.tiny_checkpoints import load
from trl.fork.compute.passes.cutting import Budget
from trl.fork.compute.passes.inference import Inference


PROMPTS = [f"{number} " * (number % 5 + 3) for number in range(12)]


@pytest.mark.parametrize("budget", [Budget(), Budget(scoring=40), Budget(cached=50)])
def test_each_row_gets_the_samples_of_the_whole_batch(budget):
    model, tokenizer = load()
    inputs = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    config = GenerationConfig(max_new_tokens=12, do_sample=True, eos_token_id=list(range(4, 70)), pad_token_id=0)
    torch.manual_seed(0)
    expected, next_draw = model.generate(**inputs, generation_config=config), torch.rand(())
    torch.manual_seed(0)
    with small_device(45) as failures, Inference(budget).generating(model, config):
        assert torch.equal(model.generate(**inputs, generation_config=config), expected)
    assert torch.rand(()) == next_draw
    assert bool(failures) == (budget.scoring is None and budget.cached != 50)
