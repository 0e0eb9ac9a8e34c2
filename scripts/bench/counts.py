"""Count what keeps a GPU waiting for the host, in one step of a LoRA on a tiny model. A CPU's time does not show it."""

import sys
from collections import Counter
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

from tests.support.tiny_checkpoints import checkpoint
from tests.support.trainers import build

from .harness import print_row, report, results_of


TRAINERS = ("sft", "dpo", "kto", "reward", "grpo")
MICRO_BATCHES = 8
_READS = ("_local_scalar_dense", "nonzero", "_unique2", "masked_select", "masked_scatter_backward", "equal")


class _Step(TrainerCallback):
    """Counts in the second step. "Waits" are the reads between the first layer's forward pass and its backward pass."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.stack = trainer, ExitStack()
        self.counts: Counter[str] = Counter()
        self.is_in_pass = False

    def read(self) -> None:
        self.counts.update(reads=1, waits=int(self.is_in_pass))

    def _enter_pass(self, module: nn.Module, args: Any, output: Tensor) -> None:
        if output.requires_grad and not self.is_in_pass:
            self.is_in_pass = True
            self.counts["passes"] += 1
            output.register_hook(lambda _: setattr(self, "is_in_pass", False))

    def _count(self, owner: object, method: str, name: str) -> None:
        original = getattr(owner, method)

        def counting(*args: Any, **kwargs: Any) -> Any:
            self.counts[name] += 1
            return original(*args, **kwargs)

        counting.__module__ = original.__module__
        self.stack.enter_context(patch.object(owner, method, counting))

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.stack.close()
        if state.global_step == 1:
            (first,) = (module for name, module in self.trainer.model.named_modules() if name.endswith("layers.0.mlp"))
            self._count(first, "named_modules", "walks")
            self._count(first, "named_children", "walks")
            self._count(self.trainer, "compute_loss", "losses")
            self.stack.enter_context(first.register_forward_hook(self._enter_pass))
            self.stack.enter_context(_Operators(self))
            self.stack.enter_context(_Copies(self))


class _Operators(TorchDispatchMode):
    def __init__(self, step: _Step) -> None:
        super().__init__()
        self.step = step

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        self.step.counts["operators"] += not function.is_view
        has_mask = name.startswith("index") and any(
            getattr(item, "dtype", None) is torch.bool for item in tree_leaves(args[1])
        )
        if name in _READS or has_mask:
            self.step.read()
        return function(*args, **kwargs or {})


class _Copies(TorchFunctionMode):
    """Those between the host and the device that wait. On a CPU they run no operator."""

    def __init__(self, step: _Step) -> None:
        super().__init__()
        self.step = step

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        goes_down = name in ("cpu", "tolist") and args[0].is_floating_point()
        has_list = name == "__getitem__" and isinstance(args[1], list)
        if goes_down or has_list or (name == "tensor" and "device" in (kwargs or {})):
            self.step.read()
        return function(*args, **kwargs or {})


def _rows(name: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {"prompt": f"Name the intent of this one: {row * 37 % 101} {'?' * (row % 7)}"} for row in range(128)
    ]
    for number, row in enumerate(rows):
        pair = {"chosen": f" {number} yes", "rejected": " no"}
        columns: dict[str, Any] = {
            "sft": {"completion": " yes"},
            "kto": {"completion": " yes", "label": number % 2 == 0},
        }
        row |= pair if name in ("dpo", "reward") else columns.get(name, {})
    return rows


def counts_of(name: str, **options: Any) -> dict[str, int]:
    options |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": MICRO_BATCHES, "max_steps": 2}
    options |= {"beta": 0.1} if name == "grpo" else {}
    lora = LoraConfig(target_modules="all-linear", task_type="SEQ_CLS" if name == "reward" else "CAUSAL_LM")
    trainer = build(
        name, _rows(name), checkpoint(num_hidden_layers=4), peft_config=lora, use_cpu=True, bf16=True, **options
    )
    step = _Step(trainer)
    trainer.add_callback(step)
    trainer.train()
    return step.counts


def counts_of_stock() -> dict[str, dict[str, int]]:
    return dict(zip(TRAINERS, results_of(__spec__.name, ["--stock"], is_stock=True), strict=True))


if __name__ == "__main__" and "--stock" in sys.argv:
    for name in TRAINERS:
        report(counts_of(name))
elif __name__ == "__main__":
    kinds = ("passes", "walks", "operators", "reads", "waits", "losses")
    table = [
        (name, side, counts)
        for name, stock in counts_of_stock().items()
        for side, counts in (
            ("stock", stock),
            ("no flag", counts_of(name)),
            ("a budget", counts_of(name, max_tokens_per_pass=200)),
        )
    ]
    print_row("Trainer", "Side", *kinds)
    for name, side, counts in table:
        print_row(name, side, *(counts.get(kind, 0) for kind in kinds))
