"""What keeps a GPU waiting for the host can be counted on a CPU."""

import pytest
import torch
from torch._dynamo.utils import counters

from scripts.bench import counts
from tests.support.tiny_checkpoints import checkpoint
from tests.support.trainers import build


def test_a_step_beside_stocks():
    for name, stock in counts.counts_of_stock().items():
        default, cut = counts.counts_of(name), counts.counts_of(name, max_tokens_per_pass=200)
        assert default["walks"] <= stock["walks"] and default["operators"] < 0.9 * stock["operators"]
        assert default["losses"] == stock["losses"] == counts.MICRO_BATCHES

        assert cut["passes"] >= 3 and cut["walks"] <= (16 if name == "grpo" else 8) < stock["walks"]
        assert cut["reads"] < stock["reads"] and cut["operators"] < 1.1 * stock["operators"]
        # KTO's own loss looks for the desirable rows. So does the LM head for the scored tokens of a row that is alone.
        assert cut["waits"] <= {"kto": 16, "sft": 4}.get(name, 0) < stock["waits"]
        # GRPO has shuffled the rows of a prompt over all micro-batches
        rounds = counts.MICRO_BATCHES * cut["passes"] if name == "grpo" else counts.MICRO_BATCHES + cut["passes"]
        assert cut["losses"] <= 2 * counts.MICRO_BATCHES + rounds


def test_a_step_reads_no_package_metadata(monkeypatch):
    rows = [{"prompt": "Why?", "chosen": " a", "rejected": " b"}] * 8
    trainer = build("dpo", rows, max_steps=1, max_tokens_per_pass=100)
    step = trainer.training_step

    def without_metadata(*args):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("importlib.metadata.Distribution.from_name", pytest.fail)
            return step(*args)

    monkeypatch.setattr(trainer, "training_step", without_metadata)
    assert trainer.train().global_step == 1


def test_no_more_graphs_are_compiled():
    def graphs(**options):
        torch.compiler.reset()
        counters.clear()
        rows = [{"prompt": "Why? " * (3 + row)} for row in range(8)]
        options |= {"torch_compile_backend": "aot_eager", "max_steps": 4, "gradient_checkpointing": False}
        build("grpo", rows, checkpoint(num_hidden_layers=12), use_cpu=True, **options).train()
        return counters["stats"]["unique_graphs"]

    assert 0 < graphs(max_tokens_per_pass=4096) <= graphs()
