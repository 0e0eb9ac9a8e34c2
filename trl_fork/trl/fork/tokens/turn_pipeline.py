"""Add `train_each_turn` to SFT."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import TrainingArguments

from ..data.layouts.storage import Data
from ..data.media.rows import Row
from ..data.media.scanning import ROW_INDEX, naming_row
from ..data.task import Task
from .collate import TRAINED, Batcher
from .each_turn import TurnScreen
from .pipeline import RowPipeline
from .prepared import Prepared
from .render import Renderer
from .screen import Screen


@dataclass
class TurnCollator:
    """A conversation is one row of the dataset, and as many rows of the batch as it has sequences."""

    renderer: Renderer
    max_length: int | None
    pad_to_multiple_of: int | None

    def __call__(self, rows: list[Row]) -> dict[str, Any]:
        screen = TurnScreen(Task.SFT, self.renderer, "text", self.max_length, "")
        sequences, indices = [], []
        for row in rows:
            with naming_row(row.get(ROW_INDEX)):
                own, _ = screen.sequences(row)
            sequences += own
            indices += [row.get(ROW_INDEX)] * len(own)
        batcher = Batcher(self.renderer, self.max_length, "keep_start", self.pad_to_multiple_of)
        tokens, media = batcher(sequences, indices)
        tokens["labels"] = tokens["input_ids"].masked_fill(~tokens.pop(TRAINED), -100)
        return tokens | media


class TurnPipeline(RowPipeline):
    def renderer(self, plain: Renderer) -> Renderer:
        return replace(plain, chat_template=None, assistant_only=True, beside_media=plain.is_vlm)

    def _is_batchwise(self, dataset: Data, args: TrainingArguments, is_formatted: bool) -> bool:
        return True

    def _screen(self, prepared: Prepared, args: TrainingArguments) -> Screen:
        return TurnScreen(**vars(super()._screen(prepared, args)))


def turn_pipeline(rows: RowPipeline, args: TrainingArguments, is_formatted: bool) -> TurnPipeline:
    clashes = {
        "a `data_collator`": not rows.collation.is_default,
        "`formatting_func`": is_formatted,
        "`skip_prepare_dataset`": rows.collation.is_skipped,
        "`packing` or `padding_free`": args.packing or args.padding_free,
        "`truncation_mode='keep_end'`": args.truncation_mode != "keep_start",
    }
    if clash := next(filter(clashes.get, clashes), None):
        raise ValueError(f"`train_each_turn` makes its own batches, so it does not go with {clash}.")
    return TurnPipeline(**vars(replace(rows, collation=replace(rows.collation, encodes=True))))
