"""A generation metric as a reward: each completion is scored against its row's own answer."""

from typing import Any

from ..data.layouts.turns import text_of
from ..data.sources.additions import REFERENCE
from .metrics import resolve_metrics
from .responses import without_reasoning


class MetricReward:
    def __init__(self, name: str) -> None:
        self.__name__ = name  # under which trainers log it
        self.metric = resolve_metrics([name])[0].function

    def __call__(self, completions: list[Any], **columns: Any) -> list[float]:
        texts = [item if isinstance(item, str) else text_of(item[-1]) for item in completions]
        pairs = zip(map(without_reasoning, texts), map(without_reasoning, columns[REFERENCE]), strict=True)
        return [self.metric([prediction], [reference]) for prediction, reference in pairs]
