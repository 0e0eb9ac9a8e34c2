"""Whole steps of `train()`, with the sampler, generation and the optimizer: the release, and the fork with sharing."""

import argparse
import importlib
import random
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scripts.series.project import Project

from . import swift
from .harness import SMOLLM, Loop, Result, Side, arguments, compare, print_row


class Case(NamedTuple):
    """Lengths are in tokens. The rows of a step have `common` in common, and then `prompt` of their own."""

    trainer: str
    batch: int
    accumulation: int
    common: int
    prompt: int
    answer: int
    lora: bool = False
    turns: int = 1

    @property
    def rows(self) -> int:
        return self.batch * self.accumulation

    def scaled(self, factor: float) -> "Case":
        lengths = self.common, self.prompt, self.answer
        common, prompt, answer = (max(round(length * factor), 2) if length else 0 for length in lengths)
        return self._replace(common=common, prompt=prompt, answer=answer)

    @property
    def ideal(self) -> float:
        """The tokens of a step's sequences, over the distinct ones among them."""
        answers = 2 if self.trainer in ("DPO", "Reward") else 1
        turn = self.prompt + self.answer
        every = self.rows * answers * sum(self.common + count * turn for count in range(1, self.turns + 1))
        return every / (self.common + self.rows * self.turns * (self.prompt + answers * self.answer))


CASES = {
    "GRPO": Case("GRPO", 8, 1, 512, 0, 64),
    "PPO": Case("PPO", 8, 1, 500, 12, 32),
    "LoRA SFT": Case("SFT", 1, 8, 500, 0, 60, lora=True),
    "LoRA DPO": Case("DPO", 1, 6, 400, 0, 15, lora=True),
    "LoRA SFT, each turn": Case("SFT", 1, 1, 0, 30, 30, lora=True, turns=8),
    "DPO": Case("DPO", 4, 1, 0, 200, 15),
    "KTO": Case("KTO", 4, 1, 200, 0, 15),
    "SFT, nothing shared": Case("SFT", 4, 1, 0, 64, 64),
    "Reward, nothing shared": Case("Reward", 2, 1, 0, 0, 128),
}
WORDS = "the a river stone walks under over why blue seven quickly house green light road water".split()
_BUDGET = 4096  # tokens, at a scale of 1
_STEPS = 12


def _rows(case: Case) -> list[dict[str, Any]]:
    rng = random.Random(0)

    def text(tokens: int) -> str:  # each word is one token
        return "".join(f" {word}" for word in rng.choices(WORDS, k=tokens))

    answers = {"SFT": ["completion"], "KTO": ["completion"], "DPO": ["chosen", "rejected"]}
    answers["Reward"] = answers["DPO"]
    rows: list[dict[str, Any]] = []
    for _ in range(_STEPS):
        common = text(case.common)
        for number in range(1 if case.trainer == "GRPO" else case.rows):
            row: dict[str, Any] = {"prompt": common + text(case.prompt)}
            row |= {name: text(case.answer - 1) for name in answers.get(case.trainer, [])}
            row |= {"label": number % 2 == 0} if case.trainer == "KTO" else {}
            if case.turns > 1:
                turns = [("user", case.prompt), ("assistant", case.answer)] * case.turns
                row = {"messages": [{"role": role, "content": text(length)} for role, length in turns]}
            rows.append(row)
    if case.trainer == "PPO":  # which shuffles them
        rows = [{"prompt": common + text(case.prompt)} for _ in rows]
    return rows


def _split_by_hand(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    chats = [row["messages"] for row in rows]
    return [{"prompt": chat[:end], "completion": [chat[end]]} for chat in chats for end in range(1, len(chat), 2)]


def _spread(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
    return [float(sum(ids) % 97) for ids in completion_ids]


def in_turns(trainer: Any, turns: Iterator[None]) -> None:
    from transformers import TrainerCallback

    class Pause(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            trainer.control.should_training_stop = next(turns, "done") == "done"

    trainer.add_callback(Pause)
    next(turns)
    trainer.train()


def build(case: Case, model: str, **options: Any) -> Loop:
    from datasets import Dataset
    from peft import LoraConfig

    rows, accumulation = _rows(case), case.accumulation
    more: dict[str, Any] = {}
    if case.turns > 1 and "max_tokens_per_pass" in options:
        options["train_each_turn"] = True
    elif case.turns > 1:
        rows, accumulation = _split_by_hand(rows), accumulation * case.turns
    if case.trainer == "GRPO":
        options |= {"num_generations": case.rows, "max_completion_length": case.answer}
    elif case.trainer == "PPO":
        options |= {"response_length": case.answer, "num_ppo_epochs": 1, "num_sample_generations": 0}
    else:
        options |= {"max_length": None, "train_sampling_strategy": "sequential"}
    if case.trainer in ("GRPO", "PPO"):
        options["generation_kwargs"] = {"min_new_tokens": case.answer}
        more["reward_funcs"] = _spread
    if case.lora:
        more["peft_config"] = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    options |= {"per_device_train_batch_size": case.batch, "gradient_accumulation_steps": accumulation}
    options |= {"max_steps": 1000, "model_init_kwargs": {"dtype": "float32"}}
    module = importlib.import_module("trl.experimental.ppo" if case.trainer == "PPO" else "trl")
    args = getattr(module, f"{case.trainer}Config")(**arguments(**options))
    dataset = Dataset.from_list(rows)
    trainer = getattr(module, f"{case.trainer}Trainer")(model=model, args=args, train_dataset=dataset, **more)
    return Loop(partial(in_turns, trainer))


def _shares(result: Result) -> str:
    return ", ".join(f"{share:.0%}" for share in result.shares.values())


def run(
    names: list[str], model: str, scale: float, repeats: int, rival: Path | None = None, profile: bool = True
) -> None:
    """Print the table. Stock trl has no PPO, so there the fork without sharing stands in for it."""
    header = [
        "Case",
        "Stock s",
        "Shared",
        "Ideal",
        "No checkpointing",
        "Stock MiB",
        "Shared MiB",
        "No checkpointing MiB",
    ]
    header += ["Stock: attention, products", "Shared: attention, products", "Against ms-swift"]
    print_row(*header)
    print_row(*["---"] * len(header))
    for name in names:
        case, is_ppo = CASES[name].scaled(scale), CASES[name].trainer == "PPO"
        options = {"prefix_sharing": True} if is_ppo else {"max_tokens_per_pass": round(_BUDGET * scale)}
        with ExitStack() as stack:
            sides = {
                "stock": stack.enter_context(Side(None if is_ppo else Project().pin().release)),
                "shared": stack.enter_context(Side(None, **options)),
            }
            if not is_ppo:  # three policies and critics, with their optimizers, need more than 20 GB
                sides["unchecked"] = stack.enter_context(Side(None, **options, gradient_checkpointing=False))
            results = compare(sides, partial(build, case, model), repeats, None if profile else ())
        stock, shared, unchecked = results["stock"], results["shared"], results.get("unchecked")
        against = ""
        if rival and case.lora and case.turns == 1:
            seconds = swift.step_seconds(rival, _rows(case), case.batch, case.accumulation, repeats)
            against = f"{seconds / shared.seconds:.2f}"
        speeds = stock.seconds / shared.seconds, case.ideal, stock.seconds / unchecked.seconds if unchecked else ""
        memory = [round(result.memory) if profile and result else "" for result in (stock, shared, unchecked)]
        print_row(name, stock.seconds, *speeds, *memory, _shares(stock), _shares(shared), against)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {list(CASES)}")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every length")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--swift", type=Path, help="ms-swift's `swift` command, to time LoRA SFT and DPO with it too")
    parser.add_argument("--time-only", action="store_true", help="skip the profile, which takes much memory")
    options = parser.parse_args()
    run(options.cases, options.model, options.scale, options.repeats, options.swift, not options.time_only)


if __name__ == "__main__":
    main()
