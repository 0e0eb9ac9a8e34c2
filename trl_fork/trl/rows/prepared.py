"""The stages that a dataset went through, which lead from a batch back to the user's rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, IterableDataset
from transformers import TrainingArguments

from ..media import Row
from ..media.scanning import with_columns
from ..trainer.utils import global_then_local_main_first
from .reading.layouts import Layout
from .reading.storage import Data, is_readable, map_rows
from .render import Renderer
from .screen import Screen, screened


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
    warnings: list[str] = field(default_factory=list)
    tap: Tap = field(default_factory=Tap)

    def keep_whole(self, dataset: Data) -> Data:
        """Remember the dataset before any row is dropped or cut, and return it to go on from."""
        self.whole = dataset
        return dataset.filter(self.tap, with_indices=True) if isinstance(dataset, IterableDataset) else dataset

    def screen(self, screen: Screen, dataset: Data, num_proc: int | None) -> Data:
        with global_then_local_main_first():
            return screened(self.keep_whole(screen.judged(dataset, num_proc)), self.name, screen.bad_rows)


def _cut(table: pa.Table, length: int) -> pa.Table:
    columns = {name: pc.list_slice(table[name].combine_chunks(), 0, length) for name in table.column_names}
    labels = columns["labels"]
    rows = pc.list_parent_indices(labels).filter(pc.not_equal(labels.flatten(), -100))
    return pa.table(columns | {"is_trained": pc.is_in(pa.array(range(len(table))), rows.unique())})


def cut_at_end(dataset: Data, args: TrainingArguments) -> Dataset | None:
    """Cut SFT's rows as its trainer does, but in Arrow, which takes a tenth of the time. `None` if that cannot be done."""
    is_plain = isinstance(dataset, Dataset) and is_readable(dataset) and dataset.format["type"] is None
    if not is_plain or args.max_length is None or args.truncation_mode != "keep_start":
        return None
    tokens = dataset.select_columns(["input_ids", "labels"]).with_format("arrow")
    with global_then_local_main_first():
        cut = map_rows(
            tokens, _cut, args.max_length, batched=True, fn_kwargs={"length": args.max_length}, desc="Truncating"
        )
    kept = pc.indices_nonzero(cut.data["is_trained"]).to_pylist()
    rest = dataset.remove_columns(tokens.column_names)
    cut = cut.with_format(None).remove_columns("is_trained")
    dataset = with_columns(rest, cut) if rest.column_names else cut
    return dataset.select(kept) if len(kept) < len(dataset) else dataset
