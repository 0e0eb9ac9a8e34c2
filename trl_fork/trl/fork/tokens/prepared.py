"""The stages that a dataset went through, which lead from a batch back to the user's rows."""

from dataclasses import dataclass
from enum import Enum

from ..common.findings import Findings
from ..data.layouts.storage import Data
from .encoder import Encoder
from .screen import Screen


class Mode(Enum):
    UNTOUCHED = "the collator gets the rows as they are"
    TOKENIZED = "the rows are tokenized ahead"
    BATCHWISE = "the collator encodes the rows, batch by batch"


@dataclass
class Prepared:
    """
    Args:
        source, whole, final:
            The dataset as it was passed; the same rows with their origins, tokens and verdicts, of which none is dropped
            yet; and what is trained on.
    """

    findings: Findings
    encoder: Encoder
    source: Data
    whole: Data
    final: Data
    mode: Mode = Mode.UNTOUCHED
    is_packed: bool = False
    screen: Screen | None = None
