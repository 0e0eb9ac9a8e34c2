"""Decide how each of a trainer's datasets gets to the collator, and do the part that the trainer does not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import ProcessorMixin, Trainer

from ..media import (
    MEDIA_COLUMNS,
    ROW_INDEX,
    first_media_row,
    has_media,
    naming_row,
    refuse_media,
    undecoded,
    with_row_index,
)
from ..media.lockstep import keep_in_step
from ..media.rows import has_video
from ..trainer.utils import global_then_local_main_first
from .collating import PAIR_IDS, PAIR_MASKS, REF_LOGPS, has_prefix_attention
from .encoding import Encoder
from .example import ANSWER_MEDIA_COLUMNS, COLUMNS, Example, refuse_answer_media
from .judging import Judge
from .reading import Reader, Reading, column_names, is_readable, map_rows, warn
from .screening import screen
from .storage import may_hold
from .templates import keeping_reasoning
from .turns import LOSS_KEYS


_MASKED_TURN = rf'"({"|".join(LOSS_KEYS)})": ?(0|false)'
_OTHER_ROLE = r'^(user|tool)$|"role": ?"(user|tool)"'
_PREFIX_ATTENTION = (
    "PaliGemma reads all of the processor's `text` in both directions, and takes an answer as `suffix`."
)
_OWN_SUFFIX = "Use another model, or write a `data_collator` that passes `suffix`."


class Mode(Enum):
    UNTOUCHED = "the collator gets the rows as they are"
    TOKENIZED = "the rows are tokenized ahead"
    BATCHWISE = "the collator encodes the rows, batch by batch"


@dataclass
class Tap:
    """Lets `listener` see a stream's rows as training reads them, since a stream may not be readable twice."""

    listener: Callable[[Mapping[str, Any], int], None] | None = None

    def __call__(self, row: Mapping[str, Any], index: int) -> bool:
        if self.listener is not None:
            self.listener(row, index)
        return True


@dataclass
class Prepared:
    """
    The stages of one dataset.

    Args:
        source:
            The dataset as it was passed.
        whole:
            The same rows in the same order, as far as they are prepared, with none dropped or cut.
        final:
            What is trained on, or `None` while the trainer has yet to make it.
        is_own (`bool`):
            Whether its tokens are made from its text, rather than given.
        is_packed (`bool`):
            Whether `final` is packed.
    """

    name: str
    mode: Mode
    encoder: Encoder
    judge: Judge
    source: Any
    whole: Any
    final: Any = None
    is_own: bool = True
    is_packed: bool = False
    tap: Tap = field(default_factory=Tap)

    def keep_whole(self, dataset: Any) -> Any:
        """Remember the dataset before any row is dropped or cut, and return it to go on from."""
        self.whole = dataset
        return dataset.filter(self.tap, with_indices=True) if isinstance(dataset, IterableDataset) else dataset


@dataclass(frozen=True)
class _Tokenizer:
    """Tokenizes a row ahead, into the columns that the trainer's own preparation makes."""

    encoder: Encoder
    task: str
    text_field: str
    name: str
    honours_masks: bool

    def __call__(self, row: Mapping[str, Any], index: int) -> dict[str, Any]:
        with naming_row(index, self.name):
            encoded = self.encoder(Example.from_row(row, self.encoder.processing_class, self.task, self.text_field))
            first, start = encoded.sequences[0], encoded.prompt_length
            if self.task == "sft":
                labels = [token if trained else -100 for token, trained in zip(first.ids, first.trained, strict=True)]
                return {"input_ids": first.ids, "labels": labels}
            masks = [sequence.trained[start:] for sequence in encoded.sequences]
            if not self.honours_masks and not all(mask.all() for mask in masks):
                raise ValueError(
                    "an answer has a turn that is not to be scored. Use the default collator, which skips it."
                )
        ids = [first.ids[:start], *(sequence.ids[start:] for sequence in encoded.sequences)]
        values = [*ids, *(mask.astype(int).tolist() for mask in masks)]
        return dict(zip(PAIR_IDS + PAIR_MASKS, values, strict=True))


class Preparer:
    """
    Args:
        task (`str`):
            `"sft"`, `"dpo"`, `"reward"` or `"kto"`.
        args:
            The trainer's config.
        processing_class:
            Its tokenizer or processor.
        collator (`Callable`, *optional*):
            The collator that the user passed.
        media_collator (`type`, *optional*):
            The trainer's collator for rows with media, if it has one.
        formatting_func (`Callable`, *optional*):
            The user's own way to read a row, in SFT.
    """

    def __init__(
        self,
        task: str,
        args: Any,
        processing_class: Any,
        collator: Any = None,
        media_collator: type | None = None,
        formatting_func: Callable[..., str] | None = None,
    ) -> None:
        self.task, self.args, self.formatting_func = task, args, formatting_func
        self.encoder = Encoder(processing_class, assistant_only=task == "dpo" and args.assistant_only_loss)
        is_vlm = isinstance(processing_class, ProcessorMixin)
        text_field = args.dataset_text_field if task == "sft" else "text"
        self.reader = Reader(task, args.dataset_columns, text_field, not is_vlm, args.dataset_num_proc)

        self.is_skipped = task in ("sft", "dpo") and (args.dataset_kwargs or {}).get("skip_prepare_dataset", False)
        self.is_default = collator is None
        is_ours = media_collator is not None and (self.is_default or isinstance(collator, media_collator))
        self.is_subclass = is_ours and not self.is_default and type(collator) is not media_collator
        # Whether the collator encodes rows itself, and so takes media in any row of any dataset
        self.encodes = is_ours and is_vlm and not has_prefix_attention(processing_class)
        # A collator of the user's that gets every column sees to the media
        self.gets_all = (self.is_subclass or not (is_ours or self.is_default)) and not args.remove_unused_columns
        self.is_vision = False
        self._first: tuple[Any, Reading] | None = None

    def set_loss(self, chat_template: str | None, trains_prompt: bool, assistant_only: bool) -> None:
        """Take what SFT has decided from the train dataset's first row."""
        self.encoder = Encoder(self.encoder.processing_class, chat_template, trains_prompt, assistant_only)

    @property
    def collated_columns(self) -> list[str]:
        """The columns that the collator needs, beyond those that the trainer keeps for it."""
        if not self.encodes:
            return ["video", "videos", *REF_LOGPS] if self.is_vision else []
        own = (self.reader.text_field,) if self.task == "sft" else (*PAIR_IDS, *PAIR_MASKS, *REF_LOGPS)
        return [*COLUMNS, ROW_INDEX, *own]

    def keep_in_step(self, trainer: Trainer) -> None:
        """Let the processes of a sharded run have batches with and without media."""
        is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        if is_sharded and self.encoder.is_vlm and trainer.accelerator.num_processes > 1:
            for model in (trainer.model, getattr(trainer, "ref_model", None)):
                if model is not None:
                    keep_in_step(model, self.encoder.processing_class)

    def reading(self, dataset: Any, name: str) -> Reading:
        if self._first is not None and self._first[0] is dataset:
            return self._first[1]
        if self.formatting_func is not None or (self.is_subclass and self.gets_all):
            return Reading(self.reader.renamed(dataset))
        with global_then_local_main_first():
            return self.reader(undecoded(dataset) if self.encodes and not self.is_subclass else dataset, name)

    def read(self, dataset: Any, name: str) -> Any:
        """Return a dataset, or a dictionary of them, in trl's own format, and say how it was read."""
        if isinstance(dataset, dict):
            return {key: self.read(item, key) for key, item in dataset.items()}
        if self.is_skipped or (self.is_vision and not self.encodes) or not is_readable(dataset):
            return dataset
        dataset = self.reading(dataset, name).announced()
        if self.task == "kto" and not self.gets_all:
            return refuse_media(dataset, name, "KTO reads no video: pass its frames as `images`.", has_video)
        return dataset

    def survey(self, dataset: Any) -> Mapping[str, Any]:
        """Find out whether the train dataset has media, and return its first row as it will be read."""
        read = dataset
        try:
            if not self.is_skipped:
                self._first = dataset, self.reading(dataset, "train")
                read = self._first[1].dataset
        except ValueError:  # `begin` raises it again, unless a subclass prepares its own layout
            pass
        row = next(iter(undecoded(read)), None)
        if row is None:
            raise ValueError("The train dataset has no rows.")
        row = row if isinstance(row, Mapping) else {}
        self.is_vision = "image" in row or "images" in row
        if self.encoder.is_vlm and not self.is_vision and (self.encodes or not (self.gets_all or self.is_skipped)):
            self.is_vision = has_media(row) if isinstance(read, IterableDataset) else first_media_row(read) is not None
        if self.is_vision and self.is_default and has_prefix_attention(self.encoder.processing_class):
            if self.task != "sft":
                raise ValueError(
                    f"{_PREFIX_ATTENTION} The default collator cannot score answers for it. {_OWN_SUFFIX}"
                )
            warn(
                f"{_PREFIX_ATTENTION} With the default collator, it sees each answer that it is trained on. {_OWN_SUFFIX}"
            )
        return row

    def _is_batchwise(self, dataset: Any) -> bool:
        args = self.args
        if not self.encodes or self.task == "kto":
            return False
        if self.task == "sft":
            if self.is_vision or not self.is_default:
                return True
            needs_tokens = args.packing or args.padding_free or args.shuffle_dataset or self.formatting_func
            if isinstance(dataset, IterableDataset) and (needs_tokens or "input_ids" in column_names(dataset)):
                return False
        if isinstance(dataset, IterableDataset):  # any later row may have media
            return True
        has_column = any(name in (*MEDIA_COLUMNS, *ANSWER_MEDIA_COLUMNS) for name in dataset.column_names)
        return has_column or first_media_row(dataset) is not None

    def _needs_encoder(self, reading: Reading, names: list[str], source: Any) -> bool:
        """Whether the trainer's own tokenization would get the rows wrong."""
        layout = reading.layout
        if self.task not in ("sft", "dpo") or self.formatting_func is not None or "labels" in names:
            return False
        if layout is None or not layout.is_chat:  # it would add a second BOS or EOS to rendered text
            return self.encoder.is_vlm and (layout is not None or self.reader.text_field in names)
        if self.task == "dpo" and self.args.assistant_only_loss:
            return True
        if isinstance(reading.dataset, Dataset):
            return may_hold(reading.dataset, layout.targets, _MASKED_TURN, LOSS_KEYS)
        kinds = "Json" if source.features is None else str(source.features)
        return any(word in kinds for word in ("Json", "history", *LOSS_KEYS))

    def _tokenized(self, dataset: Any, encoder: Encoder, name: str) -> Any:
        honours_masks = self.is_default or self.encodes
        tokenizer = _Tokenizer(encoder, self.task, self.reader.text_field, name, honours_masks)
        if isinstance(dataset, IterableDataset):
            return dataset.map(tokenizer, with_indices=True)
        with global_then_local_main_first():
            options = {"num_proc": self.args.dataset_num_proc, "desc": f"Tokenizing {name} dataset"}
            return map_rows(dataset, tokenizer, with_indices=True, **options)

    def _refusing_media(self, dataset: Any, names: list[str], name: str) -> Any:
        if self.gets_all:
            return dataset
        if set(names) & set(ANSWER_MEDIA_COLUMNS):
            with naming_row(0, name):
                refuse_answer_media(next(iter(undecoded(dataset))))
        remedy = "Use a vision-language model with its processor as `processing_class`, or remove the media."
        if self.task == "reward":
            remedy = "A reward model reads only text here: remove the media."
        elif self.encoder.is_vlm:
            remedy = "Give the train dataset an `images` column (it may hold `None`), or remove the media."
        return refuse_media(dataset, name, remedy)

    def begin(self, dataset: Any, name: str) -> Prepared:
        """Prepare `dataset` as far as we do. If the result has no `final`, the trainer goes on from its `whole`."""
        is_cut_at_end = self.task in ("reward", "kto") or self.args.truncation_mode == "keep_start"
        limit = self.args.max_length if is_cut_at_end else None
        judge = Judge(self.task, self.encoder, limit, name, self.reader.text_field, self.is_subclass)
        prepared = Prepared(name, Mode.UNTOUCHED, self.encoder, judge, dataset, dataset)
        if self.is_skipped or (self.is_vision and not self.encodes):
            prepared.final, prepared.is_own = dataset, False
            return prepared
        reading = self.reading(dataset, name)
        self._first = None
        read = reading.announced()
        if isinstance(read, Dataset | IterableDataset) and self._is_batchwise(read):
            return self._batchwise(prepared, read)

        prepared.mode, prepared.whole = Mode.TOKENIZED, read
        if not is_readable(read):
            return prepared
        names = column_names(read)
        prepared.is_own = "input_ids" not in names if self.task == "sft" else reading.layout is not None
        prepared.whole = self._refusing_media(read, names, name)
        if reading.layout is not None and reading.layout.is_chat:
            prepared.encoder = keeping_reasoning(self.encoder, read, name)
        needs_encoder = prepared.is_own and self._needs_encoder(reading, names, dataset)
        if needs_encoder:
            prepared.whole = self._tokenized(prepared.whole, prepared.encoder, name)
        if self.task == "dpo" and (needs_encoder or not prepared.is_own):
            self.finish(prepared, prepared.whole)
        return prepared

    def _batchwise(self, prepared: Prepared, dataset: Dataset | IterableDataset) -> Prepared:
        prepared.mode = Mode.BATCHWISE
        prepared.encoder = prepared.judge.encoder = replace(self.encoder, beside_media=True)
        if self.task == "sft" and not is_readable(dataset):  # a transform may be slow, and is run for each batch
            prepared.whole = prepared.final = dataset
            return prepared
        dataset = prepared.keep_whole(with_row_index(dataset))
        prepared.final = screen(dataset, prepared.name, prepared.judge.raw, undecoded(dataset), self.args.disable_tqdm)
        return prepared

    def finish(self, prepared: Prepared, dataset: Dataset | IterableDataset) -> Any:
        """Screen pairs that are tokenized, and return what is trained on."""
        dataset, view = prepared.keep_whole(dataset), None
        if isinstance(dataset, Dataset):
            names = [name for name in PAIR_IDS if name in dataset.column_names]
            if self.task == "dpo" and "prompt" in dataset.column_names:
                names += ["chosen", "rejected"] * may_hold(dataset, ("chosen", "rejected"), _OTHER_ROLE)
            view = dataset.select_columns(names).with_format(None)
        prepared.final = screen(dataset, prepared.name, prepared.judge.tokenized, view, self.args.disable_tqdm)
        return prepared.final
