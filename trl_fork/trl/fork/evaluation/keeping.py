"""Choose among a prompt's scored samples, and write the choice as a row that a trainer reads."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ..data.dataset import Row
from ..data.layouts.known import is_internal, known_names
from ..data.layouts.storage import portable
from ..data.media.rows import MEDIA_COLUMNS
from ..data.task import Task


_KNOWN = {name for task in Task for name in known_names(task)} | {"labels"}


@dataclass
class Sample:
    """`completion` is a text or a list of turns, like the prompt. A sample that hit the token limit `is_cut`."""

    completion: Any
    reward: float
    is_cut: bool


def _commonest(samples: list[Sample], reward: float) -> Sample:
    """Of the samples with this reward, the one that the model wrote most often."""
    counts = Counter(str(sample.completion) for sample in samples)
    return max(
        (sample for sample in samples if sample.reward == reward), key=lambda item: counts[str(item.completion)]
    )


def best(samples: list[Sample]) -> Sample | None:
    """A sample that was cut off is never the best, since training would teach the model to stop there."""
    whole = [sample for sample in samples if not sample.is_cut]
    return _commonest(whole, max(sample.reward for sample in whole)) if whole else None


def worst(samples: list[Sample]) -> Sample:
    return _commonest(samples, min(sample.reward for sample in samples))


def training_row(row: Row, **answers: Sample) -> dict[str, Any]:
    """Return the prompt of `row` with `answers`, and those of its other columns that no trainer would read."""
    inputs = {name: row[name] for name in ("prompt", "tools", "chat_template_kwargs", *MEDIA_COLUMNS) if row.get(name)}
    others = {name: value for name, value in row.items() if name not in _KNOWN and not is_internal(name)}
    result = others | inputs | {name: sample.completion for name, sample in answers.items()}
    rewards = {f"{name}_reward": sample.reward for name, sample in answers.items()}
    return {name: portable(value) for name, value in result.items()} | rewards
