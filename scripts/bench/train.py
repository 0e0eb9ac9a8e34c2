"""Whole steps of `train()` on SmolLM2-135M, with the sampler and the optimizer: the release, and the fork with sharing."""

import argparse
import os
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any, NamedTuple

from scripts.series.project import Project

from . import swift
from .harness import SMOLLM, Side, arguments, compare, print_row


class Case(NamedTuple):
    trainer: str
    batch: int
    prompt: int  # tokens
    answer: int
    prompts: int  # how many different ones there are among the 48 rows
    spread: int = 0  # how far the length of a prompt may be from `prompt`


CASES = {
    "DPO": Case("DPO", 4, 200, 15, 48),
    "DPO, grouped": Case("DPO", 6, 400, 15, 8),
    "SFT": Case("SFT", 8, 500, 60, 1),
    "GRPO": Case("GRPO", 8, 512, 64, 48),
    "Reward": Case("Reward", 4, 200, 15, 48),
    "KTO": Case("KTO", 4, 200, 15, 48, spread=100),
    "SFT, nothing shared": Case("SFT", 4, 64, 64, 48),
}
_WORDS = "the a river stone walks under over why blue seven quickly house green light road water".split()


def _rows(case: Case) -> list[dict[str, Any]]:
    rng = random.Random(0)

    def text(tokens: int) -> str:  # each word is one token
        return "".join(f" {word}" for word in rng.choices(_WORDS, k=tokens))

    prompts = [text(case.prompt + rng.randint(-case.spread, case.spread)) for _ in range(case.prompts)]
    answers = {"SFT": ["completion"], "KTO": ["completion"], "GRPO": []}.get(case.trainer, ["chosen", "rejected"])
    rows: list[dict[str, Any]] = [{"prompt": prompts[row % case.prompts]} for row in range(48)]
    for number, row in enumerate(rows):
        row |= {name: text(case.answer - 1) for name in answers}
        row |= {"label": number % 2 == 0} if case.trainer == "KTO" else {}
    return rows


def _ready_made(case: Case, prompts: list[str], trainer: Any) -> dict[str, Any]:
    """Stands in for generation, which sharing does not touch."""
    rng = random.Random(0)
    completions = [rng.choices(range(100, 40000), k=case.answer) for _ in prompts]
    return {
        "prompt_ids": trainer.processing_class(prompts)["input_ids"],
        "completion_ids": completions,
        "logprobs": None,
    }


def _parity(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
    return [float(ids[0] % 2) for ids in completion_ids]


def _stepwise(trainer: Any) -> Callable[[], None]:
    """Start `train()`, and return a function that lets it take one more step, from sampling to logging."""
    from transformers import TrainerCallback

    go: Queue[None] = Queue()
    done: Queue[BaseException | None] = Queue()

    class Pause(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            done.put(None)
            go.get()

    def train() -> None:
        go.get()
        try:
            trainer.train()
        except BaseException as error:
            done.put(error)

    def step() -> None:
        go.put(None)
        if error := done.get():
            raise error

    trainer.add_callback(Pause)
    Thread(target=train, daemon=True).start()
    return step


def build(case: Case, **options: Any) -> Callable[[], None]:
    from datasets import Dataset

    import trl

    more: dict[str, Any] = {}
    if options and 1 < case.prompts < 48:
        options["group_by_prefix"] = True
    if case.trainer == "GRPO":
        options |= {"num_generations": case.batch, "max_completion_length": case.answer}
        more = {"reward_funcs": _parity, "rollout_func": partial(_ready_made, case)}
    options |= {
        "max_steps": 1000,
        "per_device_train_batch_size": case.batch,
        "model_init_kwargs": {"dtype": "float32"},
    }
    args = getattr(trl, f"{case.trainer}Config")(**arguments(**options))
    dataset = Dataset.from_list(_rows(case))
    trainer = getattr(trl, f"{case.trainer}Trainer")(model=SMOLLM, args=args, train_dataset=dataset, **more)
    return _stepwise(trainer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {list(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--swift", type=Path, help="ms-swift's `swift` command, to time DPO with it too")
    options = parser.parse_args()
    os.environ["MALLOC_ARENA_MAX"] = "1"  # so that the thread that trains allocates as a main thread would
    print_row("case", "stock s", "shared s", "speed ×", "stock MiB", "shared MiB", "ms-swift s", "speed ×")
    for name in options.cases:
        case = CASES[name]
        with Side(Project().pin().release) as stock, Side(prefix_sharing=True) as shared:
            results = compare({"stock": stock, "shared": shared}, partial(build, case), options.repeats)
        old, new = results.values()
        rival = []
        if options.swift and case.trainer == "DPO":
            seconds = swift.step_seconds(options.swift, _rows(case), case.batch, options.repeats)
            rival = [seconds, seconds / new.seconds]
        print_row(
            name, old.seconds, new.seconds, old.seconds / new.seconds, round(old.memory), round(new.memory), *rival
        )


if __name__ == "__main__":
    main()
