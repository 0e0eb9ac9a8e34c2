"""How long a row may be, and what becomes of one that is longer: it is cut, dropped, split or refused."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from torch import nn
from transformers import PreTrainedModel

from ..common.findings import Fault
from ..common.origins import Origin
from ..data.dataset import Data, Row, column_names, map_rows, quietly, rows_of, tables, without
from ..data.files.records import DOCUMENTS
from ..data.task import Task
from .collate import needed_length
from .render import Encoded, Renderer


LENGTHS = "trl_lengths"  # of the sequences that a row's tokens hold, if there are several
PIECE = "trl_piece"  # the length of the rows into which a text is yet to be split


def position_limit(model: PreTrainedModel) -> int | None:
    """Return the number of positions of a model that looks them up in a table. Rotary positions have no such end."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tables = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and ("position" in name or name.endswith("wpe")) and "vis" not in name
    ]
    return limit if limit and any(table.num_embeddings >= limit for table in tables) else None


def _stated_positions(config: Any) -> int | None:
    """Scaled rotary positions reach `factor` times as far, whether or not `max_position_embeddings` says so."""
    limit, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    return limit and max(limit, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", limit)))


def positions_for(model: PreTrainedModel, max_length: int | None) -> int | None:
    """The length that no row may pass. A `max_length` past the rotary positions is a choice."""
    if max_length is None:
        return _stated_positions(model.config.get_text_config())
    limit = position_limit(model)
    return limit if limit is not None and limit < max_length else None


def longest_length(dataset: Dataset) -> int:
    lengths = (pc.list_value_length(table["input_ids"]) for table in tables(dataset, ["input_ids"]))
    return max(pc.max(part).as_py() for part in lengths)


def _unpadded(row: Mapping[str, Any]) -> Row:
    is_real = np.asarray(row["attention_mask"]) != 0
    names = [name for name in ("input_ids", "labels", "attention_mask") if len(row[name]) == len(is_real)]
    return {name: np.asarray(row[name])[is_real].tolist() for name in names}


def without_padding(dataset: Data) -> Data:
    """Take out the tokens that `attention_mask` marks as padding, since the collator does not read that column."""
    if "attention_mask" not in column_names(dataset):
        return dataset
    if isinstance(dataset, Dataset):
        masks = (pc.list_flatten(table["attention_mask"]) for table in tables(dataset, ["attention_mask"]))
        if all(pc.min(mask).as_py() for mask in masks):
            return dataset
    with quietly():
        return dataset.map(_unpadded)


def is_running_text(encoded: Encoded) -> bool:
    """Whether any part of a row can be trained alone."""
    example = encoded.example
    return not (example.is_chat or example.prompt or example.media) and bool(encoded.sequences[0].trained[1:].all())


@dataclass(frozen=True)
class Fitting:
    """
    Args:
        max_length (`int`, *optional*):
            The user's, at which a row is cut: at its end, unless it `keeps_end`. A reward model's row is dropped.
        positions (`int`, *optional*):
            The most tokens that the model reads, unless `max_length` sees to that.
        packing (`str`, *optional*):
            SFT's strategy, if the rows are packed.
    """

    task: Task
    max_length: int | None = None
    keeps_end: bool = False
    positions: int | None = None
    packing: str | None = None

    @property
    def cut_at(self) -> int | None:
        """The other strategies go on with the rest of a row in the next one."""
        return self.max_length if self.packing in (None, "bfd") else None

    @property
    def kept(self) -> slice:
        return slice(-self.cut_at, None) if self.cut_at and self.keeps_end else slice(self.cut_at)

    def piece(self, row: Row, encoded: Encoded) -> int | None:
        """The length at which a row is split, if it is. A document is never cut."""
        origin = Origin.of(row)
        is_document = origin is not None and origin.source.lower().removesuffix(".gz").endswith(DOCUMENTS)
        length = self.positions or (self.cut_at if is_document else None)
        is_long = length is not None and len(encoded.sequences[0].ids) > length
        return length if is_long and self.task is Task.SFT and is_running_text(encoded) else None

    def drop(self, renderer: Renderer, encoded: Encoded, gained: int) -> Fault | None:
        """Say why `max_length` leaves nothing to train, if it does. `gained` tokens come with the row's media."""
        first, limit = encoded.sequences[0], self.cut_at
        longest = max(len(sequence.ids) for sequence in encoded.sequences) + gained
        if limit is None or longest <= limit:
            return None
        remedy = "Raise `max_length`, or leave it unset."
        if self.task is Task.REWARD:
            cause = f"it has {longest:,} tokens, and a reward model reads whole rows of up to max_length={limit}."
            return Fault("rows_dropped", f"{cause} {remedy}", lost=longest)
        length = encoded.prompt_length + gained
        if self.task is Task.SFT:
            length = needed_length(first.ids, first.trained, renderer.media_ids) - 1 + gained
        if first.trained[self.kept].any() if self.keeps_end else length < limit:
            return None
        media = f" (about {gained:,} from its images or videos)" if gained else ""
        cause = f"it has {length:,} prompt tokens{media}, so max_length={limit} leaves no completion."
        return Fault("rows_dropped", f"{cause} {remedy}{' Or lower the image size.' * bool(gained)}", lost=longest)

    def faults(self, encoded: Encoded, gained: int) -> Iterator[Fault]:
        """Of a row that is neither split nor dropped."""
        length, limit = max(len(sequence.ids) for sequence in encoded.sequences) + gained, self.cut_at
        if self.positions is not None and length > self.positions:
            cause = f"it has {length:,} tokens for {self.positions:,} positions."
            yield Fault("too_long", f"{cause} Shorten it or, to cut it, set `max_length` to at most that.")
        elif limit is not None and length > limit:
            lost = "start" if self.keeps_end else "end, and with it any stop token"
            cause = f"max_length={limit} keeps {limit:,} of {length:,} tokens, so it loses its {lost}."
            yield Fault("truncated", f"{cause} Raise `max_length`, or leave it unset.", lost=length - limit)
        is_parted = self.packing == "wrapped" or (self.packing == "bfd_split" and length > (self.max_length or length))
        if is_parted and not is_running_text(encoded):
            yield Fault("answer_split", f"`packing_strategy={self.packing!r}` is for plain text. Set it to 'bfd'.")


def _pieces(batch: Row) -> dict[str, list[object]]:
    """A piece starts with the last token of the one before, since nothing predicts its first."""
    rows: list[Row] = []
    for row in rows_of(batch):
        size = row[PIECE]
        starts = range(0, len(row["input_ids"]) - 1, size - 1) if size else ()
        parts = [{name: row[name][start : start + size] for name in Task.SFT.tokens} for start in starts]
        rows += [{**row, **part} for part in parts or [{}]]
    return {name: [row[name] for row in rows] for name in batch if name != PIECE}


def _is_used(dataset: Dataset, name: str) -> bool:
    return name in dataset.column_names and dataset.data.column(name).null_count < len(dataset.data)


def in_pieces(dataset: Data) -> Data:
    """Split the texts that are to be, and leave out the two columns unless a row needs them."""
    if not isinstance(dataset, Dataset):
        return dataset.map(_pieces, batched=True, batch_size=1, remove_columns=PIECE)
    dataset = dataset if _is_used(dataset, LENGTHS) else without(dataset, LENGTHS)
    if not _is_used(dataset, PIECE):
        return without(dataset, PIECE)
    tokens = dataset.select_columns(
        [name for name in (*Task.SFT.tokens, LENGTHS, PIECE) if name in dataset.column_names]
    )
    with quietly():
        return map_rows(tokens, _pieces, PIECE, batched=True, batch_size=16, remove_columns=PIECE)


def by_sequence(rows: list[Row]) -> list[Row]:
    """For the collator: a row that holds several sequences becomes as many rows of the batch."""
    result: list[Row] = []
    for row in rows:
        ends = [] if row.get(LENGTHS) is None else np.cumsum(row[LENGTHS]).tolist()
        spans = list(map(slice, [0, *ends], ends))
        parts: list[Row] = [{name: row[name][span] for name in Task.SFT.tokens} for span in spans]
        result += parts or [row]
    return result
