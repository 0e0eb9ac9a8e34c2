"""Whole steps of LoRA SFT on public rows: stock trl's defaults, the fork's, `"auto"`, and budgets that are set by hand."""

import argparse
import csv
import json
import random
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from scripts.series.project import Project

from . import swift
from .harness import SMOLLM, Loop, Side, arguments, compare, print_row
from .train import in_turns


_BATCH, _STEPS = 8, 12
_BUDGETS = (512, 2048)


def _chat(question: str, answer: str, system: str | None = None) -> dict[str, Any]:
    turns = [("system", system), ("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": text} for role, text in turns if text]}


def gsm8k(folder: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, (folder / "test.jsonl").read_text(encoding="utf-8").splitlines())
    return [_chat(row["question"], row["answer"]) for row in rows]


def banking77(folder: Path) -> list[dict[str, Any]]:
    with (folder / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    system = "Name the customer's intent, which is one of: " + ", ".join(sorted({row["category"] for row in rows}))
    return [_chat(row["text"], row["category"], system) for row in rows]


def build(rows: list[dict[str, Any]], **options: Any) -> Loop:
    from datasets import Dataset
    from peft import LoraConfig

    from trl import SFTConfig, SFTTrainer

    options |= {"per_device_train_batch_size": _BATCH, "train_sampling_strategy": "sequential", "max_steps": 1000}
    args = SFTConfig(**arguments(model_init_kwargs={"dtype": "float32"}, **options))
    lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    return Loop(partial(in_turns, SFTTrainer(SMOLLM, args, train_dataset=Dataset.from_list(rows), peft_config=lora)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["gsm8k", "banking77"])
    parser.add_argument("folder", type=Path, help="which has GSM8K's test.jsonl, or Banking77's train.csv")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--swift", type=Path, help="ms-swift's `swift` command, to time it too")
    options = parser.parse_args()
    rows = {"gsm8k": gsm8k, "banking77": banking77}[options.name](options.folder)
    rows = random.Random(0).sample(rows, _BATCH * _STEPS)
    by_hand = {f"budget {size}": {"max_tokens_per_pass": size, "gradient_checkpointing": False} for size in _BUDGETS}
    settings: dict[str, dict[str, Any]] = {"no flag": {}, "auto": {"max_tokens_per_pass": "auto"}, **by_hand}
    with ExitStack() as stack:
        sides = {"stock": stack.enter_context(Side(Project().pin().release))}
        sides |= {name: stack.enter_context(Side(None, **setting)) for name, setting in settings.items()}
        results = compare(sides, partial(build, rows), options.repeats, profile={"auto"})
    seconds = {name: result.seconds for name, result in results.items()}
    if options.swift:
        seconds["ms-swift"] = swift.step_seconds(options.swift, rows, _BATCH, 1, options.repeats)
    for name, time in seconds.items():
        print_row(name, f"{time:.1f} s", f"{seconds['stock'] / time:.2f}×")
    share = results["auto"].shares["matrix products"]
    print_row("auto's matrix products alone", f"{share:.0%}", f"{seconds['stock'] / seconds['auto'] / share:.2f}×")


if __name__ == "__main__":
    main()
