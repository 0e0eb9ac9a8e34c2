"""A generation metric as a reward: each completion is scored against its row's own answer."""

import json
from typing import Any

from ..data.layouts.known import REFERENCE
from .answers import scored_text
from .metrics import resolve_metrics


class MetricReward:
    def __init__(self, name: str) -> None:
        self.__name__ = name  # under which trainers log it
        self.metric = resolve_metrics([name])[0].function

    def __call__(self, completions: list[Any], **columns: Any) -> list[float]:
        predictions = [scored_text(item if isinstance(item, str) else item[-1]) for item in completions]
        pairs = zip(predictions, map(scored_text, map(json.loads, columns[REFERENCE])), strict=True)
        return [self.metric([prediction], [reference]) for prediction, reference in pairs]
