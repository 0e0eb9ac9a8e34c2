"""The lines that only a GPU reaches, against a stand-in for its driver."""

import re

import pytest
import torch
from transformers import GenerationConfig

from tests.support.budgets import trainer_for, watch
from tests.support.cuda_driver import cuda_driver
from tests.support.tiny_checkpoints import checkpoint, load
from tests.support.trainers import build, trained_weights
from trl.fork.common.isolation import RandomState, forked_rng
from trl.fork.compute.passes.auto import Probe
from trl.fork.compute.passes.measuring import free_memory
from trl.fork.compute.sharing import decoding
from trl.fork.compute.sharing.support import set_prefix_sharing


pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="The other tests run these lines on the real driver")

CUDA = torch.device("cuda")  # as accelerate gives it without a launcher
GIB = 2**30
ROWS = [{"input_ids": [20 + (row * place + row) % 90 for place in range(60)]} for row in range(24)]
ONE_STEP = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 6, "max_steps": 1}


@pytest.mark.parametrize("fraction, reserved, expected", [(1.0, 70, 59), (0.25, 5, 15)], ids=["vLLM sleeps", "capped"])
def test_free_memory(fraction, reserved, expected):
    with cuda_driver(59 * GIB) as driver:
        driver.fraction, driver.reserved = fraction, reserved * GIB
        assert free_memory(CUDA) == expected * GIB


def test_the_devices_random_state_is_restored():
    with cuda_driver():
        (generator,) = torch.cuda.default_generators
        start = RandomState(CUDA)
        with forked_rng(CUDA, seed=3):
            assert torch.rand(2, generator=generator).equal(torch.rand(2, generator=torch.Generator().manual_seed(3)))
        first = torch.rand(2, generator=generator)
        start.restore()
        assert torch.rand(2, generator=generator).equal(first)


def train_with(free, monkeypatch, **options):
    monkeypatch.setattr(Probe, "device", CUDA)
    model = checkpoint(intermediate_size=1024)
    trainer = trainer_for("SFT", ROWS, model, max_tokens_per_pass="auto", **ONE_STEP, **options)
    sizes = watch(trainer)
    with cuda_driver(free) as driver:
        weights = trained_weights(trainer)
    torch.testing.assert_close(
        weights, trained_weights(trainer_for("SFT", ROWS, model, **ONE_STEP)), atol=2e-5, rtol=1e-4
    )
    return sizes, driver.peak


def test_auto_takes_much_of_the_free_memory_and_no_more(monkeypatch, caplog):
    sizes, peak = train_with(60 * 2**20, monkeypatch)
    assert re.search(r"chose [\d,]+ tokens", caplog.text) and max(sizes) > 4 * 60
    assert 12 < peak / 2**20 < 60


@pytest.mark.parametrize("free", [-GIB, 4 * 2**20])
def test_with_next_to_no_room_auto_runs_whole_micro_batches(free, monkeypatch, caplog):
    sizes, _ = train_with(free, monkeypatch)
    assert sizes[-6:] == [4 * 60] * 6 and caplog.text.count("runs whole micro-batches") == 1


def generate(model_type, monkeypatch, **config):
    """Return the graphs that were made for prompts that share little, whose rows stop at different times."""
    model, tokenizer = load(model_type, **config)
    prompts = ["Why?", "How so, then?", "Why?", "And when is it?"] * 2
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    options = GenerationConfig(max_new_tokens=80, do_sample=True, eos_token_id=list(range(40, 46)), pad_token_id=0)
    torch.manual_seed(0)
    expected = model.generate(**inputs, generation_config=options)
    assert expected.size(1) > inputs["input_ids"].size(1) + 64 and (expected[:, -1] == 0).sum() >= 6

    set_prefix_sharing(build("sft", [{"text": "a"}]), [model], True)
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True, raising=False)
    torch.manual_seed(0)
    with cuda_driver() as driver, decoding.shared_generation(model, options):
        assert model.generate(**inputs, generation_config=options).equal(expected)
    return driver.graphs


@pytest.mark.parametrize("model_type, config", [("llama", {}), ("mistral", {"sliding_window": 9})])
def test_graphs_decode_as_the_plain_model_does(model_type, config, monkeypatch):
    graphs = generate(model_type, monkeypatch, **config)
    assert 2 <= len(graphs) <= 4 and sum(graph.replays for graph in graphs) > 60


def test_a_model_that_waits_for_the_device_is_not_captured(monkeypatch):
    def wait(module, args):
        args[0].sum().item()

    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: wait(module, args) if type(module).__name__ == "LlamaMLP" else None
    ):
        assert not generate("llama", monkeypatch)
