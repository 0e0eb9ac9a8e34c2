"""Decide how each of a trainer's datasets gets to the collator, and do the part that the trainer does not."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from datasets import Dataset, IterableDataset
from transformers import ProcessorMixin, TrainingArguments

from trl.data_utils import extract_prompt, unpair_preference_dataset
from trl.trainer.utils import global_then_local_main_first

from ..common.escaping import warn
from ..data.bad_rows import BadRows
from ..data.example import ANSWER_MEDIA_COLUMNS, COLUMNS
from ..data.layouts.known import READ_FROM
from ..data.layouts.reader import Reader, Reading, text_field_of
from ..data.layouts.storage import Data, column_names, is_readable
from ..data.media.rows import CHAT_COLUMNS, MEDIA_COLUMNS, Row, has_media, has_prefix_attention, has_video
from ..data.media.scanning import (
    NEEDS_VISION_MODEL,
    ROW_INDEX,
    first_media_row,
    refuse_media,
    undecoded,
    with_row_index,
)
from ..data.task import Task
from .prepared import Mode, Prepared
from .render import Renderer
from .screen import Screen
from .templates import keeping_reasoning
from .truncation import Truncation
from .upstream import UpstreamPreparation


_PREFIX_ATTENTION = (
    "PaliGemma reads all of the processor's `text` in both directions, and takes an answer as `suffix`."
)
_OWN_SUFFIX = "Use another model, or write a `data_collator` that passes `suffix`."
_GIVEN_LABELS = {"input_ids", "labels", "completion_mask", "assistant_masks"}


@dataclass(frozen=True)
class Collation:
    """
    What is known of a trainer's collator.

    Args:
        is_default, is_subclass (`bool`):
            Whether the trainer makes it, and whether it is a subclass of the trainer's collator for media.
        encodes (`bool`):
            Whether it encodes rows itself, and so takes media in any row of any dataset.
        gets_all (`bool`):
            Whether it is the user's and gets every column, so that it sees to the media.
        is_skipped (`bool`):
            Whether it gets the rows as they were passed.
    """

    is_default: bool
    is_subclass: bool
    encodes: bool
    gets_all: bool
    is_skipped: bool

    @classmethod
    def of(
        cls, collator: object, media_collator: type | None, processor: object, args: TrainingArguments
    ) -> "Collation":
        is_default = collator is None
        is_ours = media_collator is not None and (is_default or isinstance(collator, media_collator))
        is_users = not is_default and type(collator) is not media_collator
        encodes = is_ours and isinstance(processor, ProcessorMixin) and not has_prefix_attention(processor)
        is_skipped = (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset", False)
        return cls(is_default, is_ours and is_users, encodes, is_users and not args.remove_unused_columns, is_skipped)


@dataclass
class RowPipeline:
    """
    Reads, renders and screens the datasets of one trainer.

    Args:
        has_media (`bool`):
            Whether the train dataset has images or videos, so that the collator encodes every row.
        preparations (`list[Prepared]`):
            What became of each dataset.
        surveyed (`tuple`, *optional*):
            The train dataset and its reading, until it is prepared.
    """

    task: Task
    collation: Collation
    has_media: bool = False
    preparations: list[Prepared] = field(default_factory=list)
    surveyed: tuple[Data, Reading] | None = None

    def renderer(self, plain: Renderer) -> Renderer:
        """Return the renderer to train with, given the one that the trainer's settings describe."""
        return plain

    def reader(self, processing_class: object, args: TrainingArguments) -> Reader:
        return Reader.of(self.task, args, processing_class)

    def read(self, dataset: Data, name: str, reader: Reader, is_formatted: bool = False) -> Reading:
        if is_formatted or (self.collation.is_subclass and self.collation.gets_all):
            return Reading(reader.renamed(dataset))
        if self.surveyed is not None and self.surveyed[0] is dataset:
            return self.surveyed[1]
        with global_then_local_main_first():
            is_ours = self.collation.encodes and not self.collation.is_subclass
            return reader(undecoded(dataset) if is_ours else dataset, name)

    def _finds_media(self, dataset: Data, first: Row, is_vlm: bool, takes_media: bool) -> bool:
        collation = self.collation
        if takes_media and ("image" in first or "images" in first):
            if not is_vlm and not collation.is_skipped:
                next(iter(undecoded(self._refusing_media(dataset, "train", is_vlm))))  # our error names the row
            return True
        sees_to_media = collation.gets_all or collation.is_skipped
        if not is_vlm or (sees_to_media and not collation.encodes):
            return False
        return has_media(first) if isinstance(dataset, IterableDataset) else first_media_row(dataset) is not None

    def _check_prefix_attention(self, processing_class: object) -> None:
        if not (self.has_media and self.collation.is_default and has_prefix_attention(processing_class)):
            return
        if self.task is not Task.SFT:
            raise ValueError(f"{_PREFIX_ATTENTION} The default collator cannot score answers for it. {_OWN_SUFFIX}")
        warn(f"{_PREFIX_ATTENTION} With the default collator, it sees each answer that it trains on. {_OWN_SUFFIX}")

    def survey(
        self, dataset: Data, processing_class: object, args: TrainingArguments, takes_media: bool, is_formatted: bool
    ) -> Row:
        """Find out whether the train dataset has media, and return its first row as it will be read."""
        reading = Reading(dataset)
        if not self.collation.is_skipped:
            with suppress(ValueError):  # preparation raises it again, unless a subclass prepares a layout of its own
                reading = self.read(dataset, "train", self.reader(processing_class, args), is_formatted)
                self.surveyed = dataset, reading
        row = next(iter(undecoded(reading.dataset)), None)
        if row is None:
            raise ValueError("The train dataset has no rows.")
        row = row if isinstance(row, Mapping) else {}
        is_vlm = isinstance(processing_class, ProcessorMixin)
        self.has_media = self._finds_media(reading.dataset, row, is_vlm, takes_media)
        self._check_prefix_attention(processing_class)
        if READ_FROM in row and reading.layout and reading.layout.is_chat:
            # The trainer asks one row whether the dataset has conversations
            return {**row, **{name: [{"role": "user", "content": ""}] for name in CHAT_COLUMNS if name in row}}
        return row

    def collated_columns(self, args: TrainingArguments) -> list[str]:
        """Return the columns that the collator needs, beyond those that the trainer keeps for it."""
        known = ["ref_chosen_logps", "ref_rejected_logps"]
        if not self.collation.encodes:
            return ["video", "videos", *known] if self.has_media else []
        return [*COLUMNS, ROW_INDEX, *self.task.tokens, *known, text_field_of(args)]

    def _refusing_media(self, dataset: Data, name: str, is_vlm: bool) -> Data:
        remedy = NEEDS_VISION_MODEL
        if self.task is Task.REWARD:
            remedy = "A reward model reads only text here."
        elif is_vlm:
            remedy = "Give the train dataset an `images` column (it may hold `None`)."
        return dataset if self.collation.gets_all else refuse_media(dataset, name, remedy)

    def _is_batchwise(self, dataset: Data, args: TrainingArguments, is_formatted: bool) -> bool:
        """Whether the collator encodes the rows of `dataset`."""
        if not self.collation.encodes or not isinstance(dataset, Dataset | IterableDataset):
            return False
        if self.has_media or self.task is Task.KTO:
            return self.has_media
        if self.task is Task.SFT and not self.collation.is_default:
            return True
        if isinstance(dataset, Dataset):
            has_column = any(name in (*MEDIA_COLUMNS, *ANSWER_MEDIA_COLUMNS) for name in dataset.column_names)
            return has_column or first_media_row(dataset) is not None
        if self.task is Task.SFT and (args.packing or args.padding_free or args.shuffle_dataset or is_formatted):
            return False
        return "input_ids" not in column_names(dataset)  # any later row of a stream may have media

    def _screen(self, prepared: Prepared, args: TrainingArguments) -> Screen:
        limit = args.max_length if getattr(args, "truncation_mode", "keep_start") == "keep_start" else None
        return Screen(
            self.task, prepared.renderer, text_field_of(args), limit, prepared.name, bad_rows=BadRows.of(args)
        )

    def _leave_to_collator(self, prepared: Prepared, dataset: Data, args: TrainingArguments) -> Data:
        prepared.mode = Mode.BATCHWISE
        prepared.renderer = replace(prepared.renderer, beside_media=prepared.renderer.is_vlm)
        if self.task is Task.KTO and not self.collation.gets_all:
            remedy = "KTO reads no video: pass its frames as `images`."
            dataset = refuse_media(dataset, prepared.name, remedy, has_video)
        if not is_readable(dataset):  # a transform may be slow, and is run for each batch
            return dataset
        screen = replace(self._screen(prepared, args), is_lenient=self.collation.is_subclass)
        return prepared.screen(with_row_index(dataset), screen, args.dataset_num_proc)

    def _leave_to_trainer(
        self, prepared: Prepared, dataset: Data, args: TrainingArguments, upstream: UpstreamPreparation
    ) -> Data:
        """Take the tokens that the rows have, or that the trainer makes of rows that are the user's business."""
        if self.task is Task.KTO:
            return dataset
        if self.task is not Task.DPO or prepared.is_own or "prompt_ids" not in column_names(dataset):
            dataset = upstream.tokenize(dataset)
        screen = None if self.task is Task.SFT else self._screen(prepared, args)
        return prepared.screen(dataset, screen, args.dataset_num_proc)

    def _render(self, prepared: Prepared, dataset: Data, args: TrainingArguments) -> Data:
        task, names = self.task, column_names(dataset)
        if prepared.layout is not None and prepared.layout.is_chat:
            prepared.renderer = keeping_reasoning(prepared.renderer, dataset, prepared.name, task is Task.REWARD)
        needs_prompt = task is Task.KTO or (task is Task.DPO and self.collation.gets_all)
        if needs_prompt and "prompt" not in names:
            dataset = dataset.map(extract_prompt)
        if task is Task.KTO and "chosen" in names:
            dataset = unpair_preference_dataset(with_row_index(dataset))
        screen = replace(self._screen(prepared, args), columns=task.tokens)
        if task is Task.DPO and not (self.collation.is_default or self.collation.encodes):
            screen.columns = task.tokens[:3]  # only trl's own collators know the masks
        if task is Task.SFT:
            screen.limit = None  # `prepared.truncation` decides
        return prepared.screen(dataset, screen, args.dataset_num_proc)

    def _tokenize(
        self, prepared: Prepared, reading: Reading, args: TrainingArguments, upstream: UpstreamPreparation
    ) -> Data:
        dataset, prepared.mode, prepared.is_packed = reading.dataset, Mode.TOKENIZED, upstream.is_packed
        if not is_readable(dataset):
            return upstream.finish(dataset)
        names = column_names(dataset)
        prepared.is_own = "input_ids" not in names if self.task is Task.SFT else reading.has_text
        prepared.truncation = Truncation.of(args, upstream.is_packed) if self.task is Task.SFT else None
        dataset = self._refusing_media(dataset, prepared.name, prepared.renderer.is_vlm)
        has_labels = self.task is Task.SFT and not _GIVEN_LABELS.isdisjoint(names)
        # The user's own collator may look for the EOS that the trainer adds to plain text
        wants_eos = self.collation.gets_all and not (reading.layout and reading.layout.is_chat)
        if has_labels or wants_eos or not reading.has_text:
            dataset = self._leave_to_trainer(prepared, dataset, args, upstream)
        else:
            dataset = self._render(prepared, dataset, args)
        return upstream.finish(dataset, prepared.truncation) if self.task.answers == 1 else dataset

    def prepare(
        self,
        dataset: Data,
        name: str,
        renderer: Renderer,
        args: TrainingArguments,
        upstream: UpstreamPreparation | None = None,
    ) -> Prepared:
        """
        Read, render and screen one dataset.

        Without `upstream`, the rows are left for the collator to encode.
        """
        prepared = Prepared(name, renderer, dataset, dataset, dataset)
        is_formatted = upstream is not None and upstream.is_formatted
        if not self.collation.is_skipped and (upstream is not None or self.collation.encodes):
            reading = self.read(dataset, name, self.reader(renderer.processing_class, args), is_formatted)
            self.surveyed, prepared.layout, prepared.warnings = None, reading.layout, reading.warnings
            if self._is_batchwise(reading.announced(), args, is_formatted):
                prepared.final = self._leave_to_collator(prepared, reading.dataset, args)
            elif upstream is not None:
                prepared.final = self._tokenize(prepared, reading, args, upstream)
        self.preparations.append(prepared)
        return prepared

    def preparation_of(self, final: object) -> Prepared | None:
        return next((item for item in self.preparations if item.final is final), None)
