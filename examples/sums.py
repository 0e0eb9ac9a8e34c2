"""The reward function of grpo.sh."""

import re
from typing import Any


def has_result(completions: list[list[dict[str, str]]], answer: list[str], **kwargs: Any) -> list[float]:
    """1 if a completion's last number is the one after `####` in the row's `answer`."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    results = [text.rpartition("####")[2].strip() for text in answer]
    return [float(found[-1:] == [result]) for found, result in zip(numbers, results, strict=True)]
