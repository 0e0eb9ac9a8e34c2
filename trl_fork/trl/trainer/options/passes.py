"""Running an optimizer step in passes of a limited size."""

from dataclasses import dataclass, field

from .sharing import SharingOptions


@dataclass
class PassOptions(SharingOptions):
    max_tokens_per_pass: int | str | None = field(
        default=None,
        metadata={
            "help": 'A number, or "auto" to measure what fits. The rows of each optimizer step are sorted by prefix, '
            "and run in as few passes as hold this many distinct tokens each. The results are the same. It turns "
            "`prefix_sharing` on where that is exact."
        },
    )

    def __post_init__(self) -> None:
        # A step that runs out of memory is always run again in smaller passes. `Trainer` would start the run over.
        self.auto_find_batch_size = False
        given = self.max_tokens_per_pass
        if given is not None:
            if str(given).lower() == "auto":
                self.max_tokens_per_pass = "auto"
            elif str(given).isdecimal() and int(given) > 0:
                self.max_tokens_per_pass = int(given)
            else:
                raise ValueError(f'`max_tokens_per_pass` must be at least 1, or "auto". Got {given!r}.')
            self.prefix_sharing = True
        super().__post_init__()
