"""Computing each shared prefix once."""

from dataclasses import dataclass, field

from ..base_config import _BaseConfig


@dataclass
class SharingOptions(_BaseConfig):
    prefix_sharing: bool = field(
        default=False,
        metadata={
            "help": "Whether to run each batch as one row without padding, in which any prefix that sequences share, "
            "images included, is computed once. The results are the same. A model for which they would not "
            "be is refused."
        },
    )
