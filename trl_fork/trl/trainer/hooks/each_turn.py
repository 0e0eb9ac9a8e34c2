"""Add `train_each_turn` to SFT."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import TrainingArguments

from ...media import ROW_INDEX, Row, naming_row
from ...rows import Renderer, Task
from ...rows.collate import TRAINED, Batcher
from ...rows.each_turn import TurnScreen
from ...rows.prepared import Prepared
from ...rows.reading.storage import Data
from ...rows.screen import Screen
from ..row_pipeline import RowPipeline
from .rows import RowHooks, renderer_of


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


def split_turns(trainer: RowHooks, args: TrainingArguments, formatting_func: object) -> None:
    """With `train_each_turn`, give a trainer that has surveyed its rows the pipeline for that."""
    if not args.train_each_turn or trainer._trl_rows is None:
        return
    collation = trainer._trl_rows.collation
    clashes = {
        "a `data_collator`": not collation.is_default,
        "`formatting_func`": formatting_func is not None,
        "`skip_prepare_dataset`": collation.is_skipped,
        "`packing` or `padding_free`": args.packing or args.padding_free,
        "`truncation_mode='keep_end'`": args.truncation_mode != "keep_start",
    }
    for name in filter(clashes.get, clashes):
        raise ValueError(f"`train_each_turn` makes its own batches, so it does not go with {name}.")
    trainer._trl_rows = TurnPipeline(**vars(trainer._trl_rows))
    trainer._trl_rows.collation = replace(collation, encodes=True)


class TurnHooks(RowHooks):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self._trl_rows, TurnPipeline):
            renderer = renderer_of(self, self.processing_class, self.args)
            self.data_collator = TurnCollator(renderer, self.args.max_length, self.args.pad_to_multiple_of)
