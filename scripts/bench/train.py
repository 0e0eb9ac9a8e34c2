"""Whole steps of `train()` on SmolLM2-135M, with the sampler and the optimizer: the release, and the fork with sharing."""

import argparse
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from scripts.series.project import Project

from .harness import SMOLLM, Side, arguments, print_row


class Case(NamedTuple):
    trainer: str
    batch: int
    prompt: int  # tokens
    answer: int
    prompts: int  # how many different ones there are among the 48 rows


CASES = {
    "DPO": Case("DPO", 2, 200, 15, 48),
    "DPO, grouped": Case("DPO", 6, 400, 15, 8),
    "SFT": Case("SFT", 8, 500, 60, 1),
    "GRPO": Case("GRPO", 8, 512, 64, 48),
    "Reward": Case("Reward", 2, 200, 15, 48),
    "SFT, nothing shared": Case("SFT", 4, 64, 64, 48),
}
_WORDS = "the a river stone walks under over why blue seven quickly house green light road water".split()


def _rows(case: Case) -> list[dict[str, str]]:
    rng = random.Random(0)

    def text(tokens: int) -> str:  # each word is one token
        return "".join(f" {word}" for word in rng.choices(_WORDS, k=tokens))

    prompts = [text(case.prompt) for _ in range(case.prompts)]
    answers = {"SFT": ["completion"], "GRPO": []}.get(case.trainer, ["chosen", "rejected"])
    return [
        {"prompt": prompts[row % case.prompts]} | {name: text(case.answer - 1) for name in answers}
        for row in range(48)
    ]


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


def build(case: Case, **options: Any) -> Callable[[], float]:
    from datasets import Dataset

    import trl

    more: dict[str, Any] = {}
    if options and 1 < case.prompts < 48:
        options["group_by_prefix"] = True
    if case.trainer == "GRPO":
        options |= {"num_generations": case.batch, "max_completion_length": case.answer}
        more = {"reward_funcs": _parity, "rollout_func": partial(_ready_made, case)}
    options |= {"max_steps": 1, "per_device_train_batch_size": case.batch, "model_init_kwargs": {"dtype": "float32"}}
    args = getattr(trl, f"{case.trainer}Config")(**arguments(**options))
    dataset = Dataset.from_list(_rows(case))
    trainer = getattr(trl, f"{case.trainer}Trainer")(model=SMOLLM, args=args, train_dataset=dataset, **more)
    return lambda: trainer.train().training_loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {list(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="measure the peak of one more step")
    options = parser.parse_args()
    print_row("case", "stock s", "shared s", "speed ×", "stock MiB", "shared MiB")
    with Side(Project().pin().release) as stock, Side(prefix_sharing=True) as shared:
        for name in options.cases:
            sides = (stock, shared)
            for side in sides:
                side.ask(partial(build, CASES[name], **side.options))
            runs = [[side.ask("time")[0] for side in sides] for _ in range(options.repeats)]
            old, new = map(statistics.median, zip(*runs, strict=True))
            memory = [round(side.ask("memory")) if options.memory else "" for side in sides]
            print_row(name, old, new, old / new, *memory)


if __name__ == "__main__":
    main()
