"""The stages that a dataset went through, which lead from a batch back to the user's rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

from datasets import IterableDataset

from trl.trainer.utils import global_then_local_main_first

from ..data.bad_rows import BadRows
from ..data.layouts.known import Layout
from ..data.layouts.storage import Data
from ..data.media.rows import Row
from .render import Renderer
from .screen import Screen
from .truncation import Truncation
from .verdicts import DROPS, screened, verdict_of


class Mode(Enum):
    UNTOUCHED = "the collator gets the rows as they are"
    TOKENIZED = "the rows are tokenized ahead"
    BATCHWISE = "the collator encodes the rows, batch by batch"


@dataclass
class Tap:
    """Lets `listener` see a stream's rows as training reads them, since a stream may not be readable twice."""

    listener: Callable[[Row, int], None] | None = None

    def __call__(self, row: Row, index: int) -> bool:
        if self.listener is not None:
            self.listener(row, index)
        return True


@dataclass
class Prepared:
    """
    Args:
        source, whole, final:
            The dataset as it was passed; the same rows as far as they are prepared, with none dropped or cut; and what
            is trained on.
        is_own, is_packed (`bool`):
            Whether its tokens are made from its text, rather than given, and whether `final` is packed.
        truncation (`Truncation`, *optional*):
            How the rows are cut, if that happens before the collator.
        warnings (`list[str]`):
            What reading said of columns that it left out.
    """

    name: str
    renderer: Renderer
    source: Data
    whole: Data
    final: Data
    mode: Mode = Mode.UNTOUCHED
    layout: Layout | None = None
    is_own: bool = True
    is_packed: bool = False
    truncation: Truncation | None = None
    warnings: list[str] = field(default_factory=list)
    tap: Tap = field(default_factory=Tap)

    def keep_whole(self, dataset: Data) -> Data:
        """Remember the dataset before any row is dropped or cut, and return it to go on from."""
        self.whole = dataset
        return dataset.filter(self.tap, with_indices=True) if isinstance(dataset, IterableDataset) else dataset

    def screen(self, dataset: Data, screen: Screen | None, num_proc: int | None) -> Data:
        """Record each row's fate, as `screen` and `truncation` decide it, and return the rows that are kept."""
        drops = self.truncation is not None and self.truncation.drops
        if screen is None and not drops:
            return self.keep_whole(dataset)
        with global_then_local_main_first():
            dataset = dataset if screen is None else screen.judged(dataset, num_proc)
            dataset = self.truncation.judged(dataset) if self.truncation and drops else dataset
            bad_rows = BadRows() if screen is None else screen.bad_rows
            return screened(self.keep_whole(dataset), self.name, bad_rows, may_be_empty=drops)

    def final_row(self, row: Row) -> Row | None:
        """Return what the collator gets of a row of `whole`, or `None` if the row is dropped."""
        if not verdict_of(row).keys().isdisjoint(DROPS):
            return None
        return row if self.truncation is None else self.truncation.cut(row)
