"""The peak memory of each path under `max_tokens_per_pass`, with some rows and with ten times as many."""

import gc
import os
import random
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import datasets
import torch
import transformers
from datasets import Dataset

from tests.support.tiny_checkpoints import assistant, checkpoint, image, user
from tests.support.trainers import build

from .harness import print_row
from .measures import MEASURES


_SIZES = {"vocab_size": 50_000, "intermediate_size": 2048}
_FEW, _BUDGET = 8, 256
_OPTIONS = {"max_steps": 1, "optim": "sgd", "gradient_checkpointing": False, "check_dataset_labels": False}

Case = Callable[..., Callable[[], object]]  # takes the rows' number and options, and returns what is to be measured


def _text(seed: int, length: int = 100) -> str:
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def _pairs(count: int) -> list[dict[str, Any]]:
    return [{"prompt": _text(row), "chosen": " yes", "rejected": " no"} for row in range(count)]


def _trainer(name: str, rows: list[dict[str, Any]], model: str | None = None, **options: Any) -> Any:
    sizes = {"per_device_train_batch_size": len(rows), "per_device_eval_batch_size": len(rows)}
    return build(
        name, rows, model or checkpoint(**_SIZES), eval_dataset=Dataset.from_list(rows), **sizes | _OPTIONS | options
    )


def _shared_system_prompt(count: int, **options: Any) -> Callable[[], object]:
    return _trainer("sft", [{"text": _text(0, 150) + _text(row, 20)} for row in range(count)], **options).train


def _evaluation(count: int, **options: Any) -> Callable[[], object]:
    return _trainer("dpo", _pairs(count), **options).evaluate


def _precomputing(count: int, **options: Any) -> Callable[[], object]:
    trainer = _trainer("dpo", _pairs(count), **options)
    return partial(trainer._precompute_ref_logps, trainer.train_dataset, "train", count)


def _generation(count: int, **options: Any) -> Callable[[], object]:
    options |= {"predict_with_generate": True, "generation_kwargs": {"max_new_tokens": 2}}
    trainer = _trainer("sft", [{"prompt": _text(row), "completion": " a"} for row in range(count)], **options)
    return partial(trainer.predict, Dataset.from_list([{"prompt": _text(row)} for row in range(count)]))


def _images(count: int, **options: Any) -> Callable[[], object]:
    """The pixels that the data loader has fetched stay on the host, and are not counted."""
    rows = [
        {"prompt": user("What?"), "completion": assistant("So."), "image": image(224, 224, row)}
        for row in range(count)
    ]
    trainer = _trainer("sft", rows, checkpoint("qwen2_vl"), max_length=None, **options)
    batches: Any = list(trainer.get_train_dataloader())
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(batches, batch_size=None)
    return trainer.train


def _margins(count: int, **options: Any) -> Callable[[], object]:
    return _trainer("reward", [row | {"margin": 0.5} for row in _pairs(count)], **options).train


def _ppo(count: int, **options: Any) -> Callable[[], object]:
    return _trainer("ppo", [{"prompt": _text(row)} for row in range(count)], num_ppo_epochs=1, **options).train


CASES: dict[str, Case] = {
    "SFT, whole rows on one long prefix": _shared_system_prompt,
    "DPO's evaluation": _evaluation,
    "`precompute_ref_log_probs`": _precomputing,
    "Generation": _generation,
    "SFT with images": _images,
    "Reward training with `margin`": _margins,
    "PPO": _ppo,
}


def peak(case: Case, rows: int, budget: int | None) -> str:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        work = case(rows, max_tokens_per_pass=budget)
        gc.collect()  # or the last case would be freed within this one
        with MEASURES["profile"]() as measured:
            work()
    return f"{measured[0]:,.0f}"


if __name__ == "__main__":
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    columns = [(rows, budget) for budget in (None, _BUDGET) for rows in (_FEW, 10 * _FEW)]
    print_row("MiB", *(f"{rows} rows, " + (f"budget {budget}" if budget else "no budget") for rows, budget in columns))
    print_row(*["---"] * 5)
    for name, case in CASES.items():
        print_row(name, *(peak(case, rows, budget) for rows, budget in columns))
