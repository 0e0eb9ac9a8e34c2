"""The option that decides which rows share a batch."""

from dataclasses import dataclass, field

from ..base_config import _BaseConfig


@dataclass
class GroupingOptions(_BaseConfig):
    group_by_prefix: bool = field(
        default=False,
        metadata={
            "help": "Whether the rows with a common prompt or image follow each other, so that they meet in a batch. "
            "The groups are shuffled, and each row appears once an epoch."
        },
    )
