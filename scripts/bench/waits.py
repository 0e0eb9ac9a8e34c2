"""Count what makes a GPU wait for the host, which the time on a CPU does not show: reads, gathers, operators and graphs."""

import os
from collections import Counter
from contextlib import redirect_stdout
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GenerationConfig

from tests.support.tiny_checkpoints import checkpoint, load
from tests.support.trainers import build
from trl.fork.compute.sharing.decoding import shared_generation
from trl.fork.compute.sharing.support import set_prefix_sharing

from .harness import print_row


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


def _train(trainer: Any) -> None:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        trainer.train()


def reads_and_gathers(**options: Any) -> tuple[int, int]:
    """In a DPO step of 8 micro-batches of 8 pairs, each of which has one pair of each of 8 prompts."""
    rows = [{"prompt": f"{row % 8}" * 40, "chosen": f"{row} yes", "rejected": "no"} for row in range(64)]
    options |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 8, "max_steps": 1, "optim": "sgd"}
    trainer = build("dpo", rows, train_sampling_strategy="sequential", check_dataset_labels=False, **options)
    _train(trainer)  # with the trial of prefix sharing
    gather = patch.object(Accelerator, "gather", autospec=True, side_effect=Accelerator.gather)
    with gather as gathers, _Operators() as operators:
        _train(trainer)
    return operators.counts["_local_scalar_dense"], gathers.call_count


def operators_for_a_token(shares: bool) -> int:
    """In decoding 8 answers to one prompt, with 24 layers."""
    model, tokenizer = load(num_hidden_layers=24)
    inputs = tokenizer(["Why? " * 8] * 8, return_tensors="pt")
    set_prefix_sharing(build("sft", [{"text": "a"}]), [model], shares)
    totals = []
    for length in (1, 2, 34):  # the first has the trial
        config = GenerationConfig(max_new_tokens=length, do_sample=True, eos_token_id=[], pad_token_id=0)
        with shared_generation(model, config), _Operators() as operators:
            model.generate(**inputs, generation_config=config)
        totals.append(operators.counts.total())
    return round((totals[2] - totals[1]) / 32)


def graphs(**options: Any) -> int:
    """That `torch_compile` makes in four steps of GRPO, with 12 layers."""
    torch.compiler.reset()
    counters.clear()
    rows = [{"prompt": "Why? " * (3 + row)} for row in range(8)]
    options |= {"torch_compile": True, "torch_compile_backend": "aot_eager", "max_steps": 4}
    _train(build("grpo", rows, checkpoint(num_hidden_layers=12), **options))
    return counters["stats"]["unique_graphs"]


if __name__ == "__main__":
    print_row("Count", "Default", "Shared")
    print_row(*["---"] * 3)
    steps = reads_and_gathers(), reads_and_gathers(max_tokens_per_pass=100)
    for name, counts in zip(("Numbers read from tensors", "Gathers"), zip(*steps, strict=True), strict=True):
        print_row(name, *counts)
    print_row("Operators for a decoded token", operators_for_a_token(False), operators_for_a_token(True))
    for name, is_on in (("Compiled graphs", False), ("Compiled graphs, with activation checkpointing", True)):
        print_row(
            name, graphs(gradient_checkpointing=is_on), graphs(gradient_checkpointing=is_on, max_tokens_per_pass=4096)
        )
