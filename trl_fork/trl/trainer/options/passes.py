"""Running an optimizer step in passes of a limited size."""

from dataclasses import dataclass, field

from .sharing import SharingOptions


@dataclass
class PassOptions(SharingOptions):
    max_tokens_per_pass: int | None = field(
        default=None,
        metadata={
            "help": "If set, the rows of each optimizer step are sorted by prefix, and run in as few passes as hold "
            "this many distinct tokens each. The results are the same. It turns `prefix_sharing` on."
        },
    )

    def __post_init__(self) -> None:
        if self.max_tokens_per_pass is not None:
            if self.max_tokens_per_pass < 1:
                raise ValueError(f"`max_tokens_per_pass` must be at least 1, got {self.max_tokens_per_pass}.")
            self.prefix_sharing = True
        super().__post_init__()
