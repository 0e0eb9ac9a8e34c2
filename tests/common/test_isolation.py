import random

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, Trainer, TrainingArguments, set_seed

from tests.support.tiny_checkpoints import arguments, load
from trl.fork.common.isolation import forked_rng, generating, stop_token_ids


pytestmark = pytest.mark.quick


DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item(), torch.rand(1, device=DEVICE).item()


def test_random_state_is_seeded_and_restored():
    set_seed(7)
    inside = draw()
    set_seed(1)
    outside = draw()
    set_seed(1)
    with pytest.raises(KeyError), forked_rng(DEVICE, seed=7):
        assert draw() == inside
        raise KeyError
    assert draw() == outside


def test_the_checkpoints_settings_stay_out_and_come_back():
    model, _ = load()
    ids = torch.tensor([[1, 40, 50]])
    expected = model.generate(ids, max_new_tokens=8, do_sample=False)
    model.generation_config.suppress_tokens = [expected[0, 3].item()]
    trainer = Trainer(model.train(), TrainingArguments(**arguments()))
    model.lm_head.eval()
    config = GenerationConfig(max_new_tokens=8)
    with pytest.raises(KeyError), generating(trainer, model, config):
        assert not model.training
        assert model.generate(ids.to(DEVICE), generation_config=config).tolist() == expected.tolist()
        raise KeyError
    assert model.generation_config.suppress_tokens == [expected[0, 3].item()]
    assert model.training and not model.lm_head.training


def test_stop_tokens_include_the_tokenizers_eos():
    model, tokenizer = load()
    model.generation_config.eos_token_id = [9, 8]
    assert stop_token_ids(model, tokenizer) == [tokenizer.eos_token_id, 9, 8]
