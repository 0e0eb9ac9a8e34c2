"""Decide how each of a trainer's datasets gets to the collator, and do the part that the trainer does not."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

from datasets import Dataset, IterableDataset
from transformers import ProcessorMixin, TrainingArguments

from trl.data_utils import extract_prompt, unpair_preference_dataset
from trl.trainer.utils import global_then_local_main_first

from ..common.findings import Fault, Findings
from ..common.origins import ORIGIN
from ..data.dataset import Data, Row, column_names, is_readable, undecoded, without
from ..data.example import ANSWER_MEDIA_COLUMNS, COLUMNS
from ..data.layouts.known import USUAL_CHATS
from ..data.layouts.reader import Reader, Reading, text_field_of
from ..data.media.rows import CHAT_COLUMNS, MEDIA_COLUMNS, has_media, has_prefix_attention, has_video
from ..data.media.scanning import NEEDS_VISION_MODEL, first_media_row, refuse_media
from ..data.task import Task
from ..data.verdicts import sifted, with_origins
from .each_turn import keeping_reasoning
from .encoder import Encoder
from .fitting import LENGTHS, PIECE, Fitting, in_pieces, longest_length, without_padding
from .screen import Rules, Screen


RulesFor = Callable[[Encoder, Data], Rules | None]

_PACK = 1024  # the tokens of a packed row, unless a row is longer
_PREFIX_ATTENTION = (
    "PaliGemma reads all of the processor's `text` in both directions, and takes an answer as `suffix`."
)
_OWN_SUFFIX = "Use another model, or write a `data_collator` that passes `suffix`."
_GIVEN_LABELS = {"input_ids", "labels", "completion_mask", "assistant_masks"}


@dataclass(frozen=True)
class UpstreamPreparation:
    """A call of `_prepare_dataset`: trl's `method`, and the `arguments` that it was to get."""

    method: Callable[..., Data]
    arguments: dict[str, Any]

    @property
    def is_formatted(self) -> bool:
        return self.arguments.get("formatting_func") is not None

    @property
    def is_packed(self) -> bool:
        return self.arguments.get("packing", False)

    def _call(self, dataset: Data, settings: dict[str, object], **changes: object) -> Data:
        """`settings` replace fields of the config. `changes` replace arguments, if this trainer has them."""
        args = copy.copy(self.arguments["args"])
        vars(args).update(settings)
        changes = {name: value for name, value in changes.items() if name in self.arguments}
        return self.method(**self.arguments | changes | {"dataset": dataset, "args": args})

    def formatted(self, dataset: Data, text_field: str, keeps_others: bool) -> Data:
        """Write what `formatting_func` makes of each row in place of the row or, if it `keeps_others`, of its conversation."""
        function = self.arguments["formatting_func"]
        replaced = {"prompt", "completion", *USUAL_CHATS} if keeps_others else set(column_names(dataset))
        with global_then_local_main_first():
            dataset = dataset.map(lambda row: {text_field: function(row)})
        return without(dataset, *replaced - {text_field})

    def tokenize(self, dataset: Data) -> Data:
        """Give the rows their tokens or labels, but leave them whole and in their order."""
        return self._call(dataset, {"max_length": None, "shuffle_dataset": False}, packing=False, formatting_func=None)

    def finish(self, dataset: Data, max_length: int | None) -> Data:
        """Do what follows tokenizing: pack and shuffle the rows, or pair them for KTO's KL term."""
        return self._call(dataset, {"max_length": max_length}, formatting_func=None)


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
        positions (`int`, *optional*):
            The most tokens that a row may have.
        has_media (`bool`):
            Whether the train dataset has images or videos, so that the collator encodes every row.
        preparations (`list[Prepared]`):
            What became of each dataset.
    """

    task: Task
    collation: Collation
    reader: Reader
    positions: int | None = None
    is_formatted: bool = False
    rules_for: RulesFor | None = None
    has_media: bool = False
    preparations: list[Prepared] = field(default_factory=list)
    _readings: WeakKeyDictionary[Data, dict[str, tuple[Reading, Findings]]] = field(default_factory=WeakKeyDictionary)

    def read(self, dataset: Data, name: str, args: TrainingArguments) -> tuple[Reading, Findings]:
        """A dataset is read once, whoever asks first."""
        findings, collation = Findings.of(args, name), self.collation
        if not is_readable(dataset) or self.is_formatted or (collation.is_subclass and collation.gets_all):
            return Reading(self.reader.renamed(dataset)), findings
        known = self._readings.setdefault(dataset, {})
        if name not in known:
            rows = undecoded(dataset) if collation.encodes and not collation.is_subclass else dataset
            with global_then_local_main_first():
                known[name] = self.reader(rows, findings), findings
        return known[name]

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

    def _check_prefix_attention(self, processing_class: object, findings: Findings) -> None:
        if not (self.has_media and self.collation.is_default and has_prefix_attention(processing_class)):
            return
        if self.task is not Task.SFT:
            raise ValueError(f"{_PREFIX_ATTENTION} The default collator cannot score answers for it. {_OWN_SUFFIX}")
        findings.add(Fault("answer_visible", f"{_PREFIX_ATTENTION} {_OWN_SUFFIX}"))

    def survey(self, dataset: Data, processing_class: object, args: TrainingArguments, takes_media: bool) -> Row:
        """Find out whether the train dataset has media, and return its first row as it will be read."""
        reading = Reading(dataset)
        if not self.collation.is_skipped:
            with suppress(ValueError):  # preparation raises it again, unless a subclass prepares a layout of its own
                reading, _ = self.read(dataset, "train", args)
        row = next(iter(undecoded(reading.dataset)), None)
        if row is None:
            raise ValueError("The train dataset has no rows.")
        row = row if isinstance(row, Mapping) else {}
        is_vlm = isinstance(processing_class, ProcessorMixin)
        self.has_media = self._finds_media(reading.dataset, row, is_vlm, takes_media)
        if reading.is_chat:  # the trainer asks one row whether the dataset has conversations, and it may be a mixture
            return {**row, **{name: [{"role": "user", "content": ""}] for name in CHAT_COLUMNS if name in row}}
        return row

    def collated_columns(self, args: TrainingArguments) -> list[str]:
        """Return the columns that the collator needs, beyond those that the trainer keeps for it."""
        known = ["ref_chosen_logps", "ref_rejected_logps"]
        if not self.collation.encodes:
            return ["video", "videos", *known] if self.has_media else [LENGTHS]
        return [*COLUMNS, ORIGIN, LENGTHS, *self.task.tokens, *known, text_field_of(args)]

    def _refusing_media(self, dataset: Data, name: str, is_vlm: bool) -> Data:
        remedy = NEEDS_VISION_MODEL
        if self.task is Task.REWARD:
            remedy = "A reward model reads only text here."
        elif is_vlm:
            remedy = "Give the train dataset an `images` column (it may hold `None`)."
        return dataset if self.collation.gets_all else refuse_media(dataset, name, remedy)

    def _is_batchwise(self, dataset: Data, args: TrainingArguments) -> bool:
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
        if self.task is Task.SFT and (args.packing or args.padding_free or args.shuffle_dataset or self.is_formatted):
            return False
        return "input_ids" not in column_names(dataset)  # any later row of a stream may have media

    def _fitting(self, prepared: Prepared, dataset: Data, args: TrainingArguments) -> Fitting:
        positions, packing = self.positions, args.packing_strategy if prepared.is_packed else None
        if packing == "bfd" and args.max_length is None and not isinstance(dataset, Dataset):
            positions = min(positions or _PACK, _PACK)  # a stream's longest row is not known
        keeps_end = getattr(args, "truncation_mode", None) == "keep_end" and not prepared.is_packed
        return Fitting(self.task, args.max_length, keeps_end, positions, packing)

    def _screen(self, prepared: Prepared, dataset: Data, args: TrainingArguments, columns: tuple[str, ...]) -> Data:
        """Record each row's fate, and return the rows that are kept."""
        findings, encoder = prepared.findings, prepared.encoder
        fitting, rules = self._fitting(prepared, dataset, args), self.rules_for and self.rules_for(encoder, dataset)
        is_lenient = self.collation.is_subclass and prepared.mode is Mode.BATCHWISE
        prepared.screen = Screen(encoder, fitting, rules, columns, is_lenient, decodes=findings.skips)
        with global_then_local_main_first():
            rows = with_origins(dataset, findings.name)
            prepared.whole = prepared.screen.judged(rows, findings.name, args.dataset_num_proc)
            return sifted(prepared.whole, findings)

    def _leave_to_collator(self, prepared: Prepared, dataset: Data, args: TrainingArguments) -> Data:
        prepared.mode, renderer = Mode.BATCHWISE, prepared.encoder.renderer
        prepared.encoder = replace(prepared.encoder, renderer=replace(renderer, beside_media=True))
        if self.task is Task.KTO and not self.collation.gets_all:
            remedy = "KTO reads no video: pass its frames as `images`."
            dataset = refuse_media(dataset, prepared.findings.name, remedy, has_video)
        # A transform may be slow, and is run for each batch
        return self._screen(prepared, dataset, args, ()) if is_readable(dataset) else dataset

    def _leave_to_trainer(
        self, prepared: Prepared, dataset: Data, args: TrainingArguments, upstream: UpstreamPreparation, has_text: bool
    ) -> Data:
        """Take the tokens that the rows have, or that the trainer makes of rows that are the user's business."""
        if self.task is Task.KTO:
            return dataset
        if self.task is not Task.DPO or has_text or "prompt_ids" not in column_names(dataset):
            dataset = upstream.tokenize(dataset)
        if self.task is not Task.SFT:
            return self._screen(prepared, dataset, args, ())
        prepared.encoder = replace(prepared.encoder, reads_labels=True, each_turn=False)
        dataset = dataset if self.collation.gets_all else without_padding(dataset)
        return self._screen(prepared, dataset, args, (*self.task.tokens, PIECE))

    def _render(self, prepared: Prepared, dataset: Data, args: TrainingArguments, is_chat: bool) -> Data:
        task, names, encoder = self.task, column_names(dataset), prepared.encoder
        if is_chat and not encoder.each_turn:
            renderer = keeping_reasoning(encoder.renderer, dataset, prepared.findings.name, task is Task.REWARD)
            prepared.encoder = replace(encoder, renderer=renderer)
        needs_prompt = task is Task.KTO or (task is Task.DPO and self.collation.gets_all)
        if needs_prompt and "prompt" not in names:
            dataset = dataset.map(extract_prompt)
        if task is Task.KTO and "chosen" in names:
            dataset = unpair_preference_dataset(dataset)
        columns = task.tokens
        if task is Task.DPO and not (self.collation.is_default or self.collation.encodes):
            columns = task.tokens[:3]  # only trl's own collators know the masks
        if task is Task.SFT:
            columns += (PIECE, LENGTHS) if is_chat and encoder.each_turn is not False else (PIECE,)
        return self._screen(prepared, dataset, args, columns)

    def _pack_length(self, dataset: Data, args: TrainingArguments) -> int:
        keeps_rows_whole = args.packing_strategy != "wrapped" and isinstance(dataset, Dataset)
        least = min(_PACK, self.positions or _PACK)
        return args.max_length or max(least, longest_length(dataset) if keeps_rows_whole else 0)

    def _tokenize(
        self, prepared: Prepared, reading: Reading, args: TrainingArguments, upstream: UpstreamPreparation
    ) -> Data:
        dataset, prepared.is_packed = reading.dataset, upstream.is_packed
        if not is_readable(dataset):
            return upstream.finish(dataset, args.max_length)
        prepared.mode, has_text = Mode.TOKENIZED, reading.has_text
        dataset = self._refusing_media(dataset, prepared.findings.name, prepared.encoder.renderer.is_vlm)
        if self.is_formatted and "input_ids" not in column_names(dataset):
            dataset, has_text = upstream.formatted(dataset, prepared.encoder.text_field, self.collation.gets_all), True
        has_labels = self.task is Task.SFT and not _GIVEN_LABELS.isdisjoint(column_names(dataset))
        # The user's own collator may look for the EOS that the trainer adds to plain text
        wants_eos = self.collation.gets_all and not reading.is_chat
        if has_labels or wants_eos or not has_text:
            dataset = self._leave_to_trainer(prepared, dataset, args, upstream, has_text)
        else:
            dataset = self._render(prepared, dataset, args, reading.is_chat)
        dataset = without(dataset, ORIGIN)
        if self.task is Task.SFT:
            dataset = in_pieces(dataset)
            return upstream.finish(dataset, self._pack_length(dataset, args) if upstream.is_packed else None)
        return upstream.finish(dataset, args.max_length) if self.task is Task.KTO else dataset

    def prepare(
        self, dataset: Data, name: str, encoder: Encoder, args: TrainingArguments, upstream: UpstreamPreparation | None
    ) -> Prepared:
        """Read, render and screen one dataset. Without `upstream`, the rows are left for the collator to encode."""
        prepared = Prepared(Findings.of(args, name), encoder, dataset, dataset, dataset)
        self._check_prefix_attention(encoder.renderer.processing_class, prepared.findings)
        if not self.collation.is_skipped and (upstream is not None or self.collation.encodes):
            reading, prepared.findings = self.read(dataset, name, args)
            if self._is_batchwise(reading.dataset, args):
                prepared.final = self._leave_to_collator(prepared, reading.dataset, args)
            elif upstream is not None:
                prepared.final = self._tokenize(prepared, reading, args, upstream)
        if self.is_formatted and (prepared.mode is not Mode.TOKENIZED or "input_ids" in column_names(dataset)):
            cause = "`formatting_func` is ignored beside `input_ids`, images and `skip_prepare_dataset`."
            prepared.findings.add(Fault("content_lost", f"{cause} Apply it with `dataset.map`."))
        self.preparations.append(prepared)
        return prepared

    def collating_screen(self, args: TrainingArguments) -> Screen:
        """What the default collator encodes a row with, if that was not done ahead."""
        encoder = self.preparations[0].encoder
        encoder = replace(encoder, renderer=replace(encoder.renderer, beside_media=True), reads_labels=False)
        return Screen(encoder, Fitting(self.task, args.max_length))

    def preparation_of(self, final: object) -> Prepared | None:
        return next((item for item in self.preparations if item.final is final), None)
