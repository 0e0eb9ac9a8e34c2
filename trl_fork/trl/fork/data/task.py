"""What differs between the trainers' rows."""

from enum import StrEnum
from typing import Self


class Task(StrEnum):
    """A kind of training, the number of `answers` in its rows, and the columns of their `tokens`."""

    answers: int
    tokens: tuple[str, ...]

    SFT = "sft", 1, ("input_ids", "labels")
    DPO = "dpo", 2, ("prompt_ids", "chosen_ids", "rejected_ids", "chosen_mask", "rejected_mask")
    REWARD = "reward", 2, ("chosen_ids", "rejected_ids")
    KTO = "kto", 1, ("prompt_ids", "completion_ids")
    PPO = "ppo", 0, ("input_ids",)
    GRPO = "grpo", 0, ()
    ANSWERED = "answered", 1, ()  # SFT's rows, but only those with a prompt

    def __new__(cls, name: str, answers: int = 0, tokens: tuple[str, ...] = ()) -> Self:
        task = str.__new__(cls, name)
        task._value_, task.answers, task.tokens = name, answers, tokens
        return task

    @classmethod
    def _missing_(cls, value: object) -> None:
        raise ValueError(f"`task` must be one of {list(map(str, cls))[:-1]}, got {value!r}.")
