"""Decide how each of a trainer's datasets gets to the collator, and do the part that the trainer does not."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import ProcessorMixin, Trainer, TrainingArguments

from ...data_utils import extract_prompt, unpair_preference_dataset
from ...escaping import warn
from ...media import MEDIA_COLUMNS, ROW_INDEX, Row, first_media_row, has_media, refuse_media, undecoded, with_row_index
from ...media.rows import CHAT_COLUMNS, has_prefix_attention, has_video
from ...rows import Reader, Renderer, Task
from ...rows.bad_rows import BadRows
from ...rows.example import ANSWER_MEDIA_COLUMNS, COLUMNS
from ...rows.positions import position_limit, refuse_long_rows
from ...rows.prepared import Mode, Prepared, cut_at_end
from ...rows.reading.layouts import READ_FROM
from ...rows.reading.reader import Reading
from ...rows.reading.storage import Data, column_names, is_readable
from ...rows.screen import Screen
from ...rows.templates import keeping_reasoning
from ..utils import global_then_local_main_first


_PREFIX_ATTENTION = (
    "PaliGemma reads all of the processor's `text` in both directions, and takes an answer as `suffix`."
)
_OWN_SUFFIX = "Use another model, or write a `data_collator` that passes `suffix`."
_GIVEN_LABELS = {"input_ids", "labels", "completion_mask", "assistant_masks"}

# A trainer's own preparation of a dataset. Unless it `cuts`, it only tokenizes.
Upstream = Callable[..., Data]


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


class RowHooks(Trainer):
    """Reads, renders and screens a trainer's datasets. It does nothing in a trainer that skipped trl's constructor."""

    _task: Task
    _collation: Collation | None = None
    _is_vision_dataset = False
    _preparations: tuple[Prepared, ...] = ()
    _surveyed: tuple[Data, Reading] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for prepared in self._preparations:
            refuse_long_rows(prepared.whole, prepared.name, position_limit(self.model), self.args.max_length)

    def _renderer(self, processing_class: object, args: TrainingArguments) -> Renderer:
        if self._task is Task.SFT:
            trains_prompt = not self.completion_only_loss
            return Renderer(processing_class, self.chat_template, trains_prompt, args.assistant_only_loss)
        return Renderer(processing_class, assistant_only=getattr(args, "assistant_only_loss", False))

    def _reader(self, processing_class: object, args: TrainingArguments) -> Reader:
        text_field = getattr(args, "dataset_text_field", "text")
        joins_text = not isinstance(processing_class, ProcessorMixin)
        return Reader(
            self._task, getattr(args, "dataset_columns", None), text_field, joins_text, args.dataset_num_proc
        )

    def _reading(self, dataset: Data, name: str, reader: Reader, is_formatted: bool = False) -> Reading:
        assert self._collation is not None
        if is_formatted or (self._collation.is_subclass and self._collation.gets_all):
            return Reading(reader.renamed(dataset))
        if self._surveyed is not None and self._surveyed[0] is dataset:
            return self._surveyed[1]
        with global_then_local_main_first():
            is_ours = self._collation.encodes and not self._collation.is_subclass
            return reader(undecoded(dataset) if is_ours else dataset, name)

    def _survey(
        self,
        task: str,
        dataset: Data,
        processing_class: object,
        args: TrainingArguments,
        collator: object = None,
        media_collator: type | None = None,
        formatting_func: object = None,
    ) -> Row:
        """Find out whether the train dataset has media, and return its first row as it will be read."""
        self._task = Task(task)
        collation = self._collation = Collation.of(collator, media_collator, processing_class, args)
        reader, read = self._reader(processing_class, args), dataset
        try:
            if not collation.is_skipped:
                self._surveyed = dataset, self._reading(dataset, "train", reader, formatting_func is not None)
                read = self._surveyed[1].dataset
        except ValueError:  # preparation raises it again, unless a subclass prepares a layout of its own
            pass
        row = next(iter(undecoded(read)), None)
        if row is None:
            raise ValueError("The train dataset has no rows.")
        row = row if isinstance(row, Mapping) else {}
        is_vlm = isinstance(processing_class, ProcessorMixin)
        is_vision = media_collator is not None and ("image" in row or "images" in row)
        if is_vision and not is_vlm and not collation.is_skipped:
            next(iter(undecoded(self._refusing_media(read, "train", is_vlm))))  # ours names the way out
        if is_vlm and not is_vision and (collation.encodes or not (collation.gets_all or collation.is_skipped)):
            is_vision = has_media(row) if isinstance(read, IterableDataset) else first_media_row(read) is not None
        if is_vision and collation.is_default and has_prefix_attention(processing_class):
            if self._task is not Task.SFT:
                raise ValueError(
                    f"{_PREFIX_ATTENTION} The default collator cannot score answers for it. {_OWN_SUFFIX}"
                )
            warn(
                f"{_PREFIX_ATTENTION} With the default collator, it sees each answer that it trains on. {_OWN_SUFFIX}"
            )
        self._is_vision_dataset = is_vision
        if READ_FROM in row and self._surveyed and self._surveyed[1].layout and self._surveyed[1].layout.is_chat:
            # The trainer asks one row whether the dataset has conversations
            return {**row, **{name: [{"role": "user", "content": ""}] for name in CHAT_COLUMNS if name in row}}
        return row

    def _collated_columns(self) -> list[str]:
        """The columns that the collator needs, beyond those that the trainer keeps for it."""
        known = ["ref_chosen_logps", "ref_rejected_logps"]
        if self._collation is None or not self._collation.encodes:
            return ["video", "videos", *known] if self._is_vision_dataset else []
        return [*COLUMNS, ROW_INDEX, *self._task.tokens, *known, getattr(self.args, "dataset_text_field", "text")]

    def _refusing_media(self, dataset: Data, name: str, is_vlm: bool) -> Data:
        remedy = "Use a vision-language model with its processor as `processing_class`."
        if self._task is Task.REWARD:
            remedy = "A reward model reads only text here."
        elif is_vlm:
            remedy = "Give the train dataset an `images` column (it may hold `None`)."
        return dataset if self._collation is None or self._collation.gets_all else refuse_media(dataset, name, remedy)

    def _is_batchwise(self, dataset: Data, args: TrainingArguments, is_formatted: bool) -> bool:
        """Whether the collator encodes the rows of `dataset`."""
        assert self._collation is not None
        if not self._collation.encodes or not isinstance(dataset, Dataset | IterableDataset):
            return False
        if self._is_vision_dataset or self._task is Task.KTO:
            return self._is_vision_dataset
        if self._task is Task.SFT and not self._collation.is_default:
            return True
        if isinstance(dataset, Dataset):
            has_column = any(name in (*MEDIA_COLUMNS, *ANSWER_MEDIA_COLUMNS) for name in dataset.column_names)
            return has_column or first_media_row(dataset) is not None
        if self._task is Task.SFT and (args.packing or args.padding_free or args.shuffle_dataset or is_formatted):
            return False
        return "input_ids" not in column_names(dataset)  # any later row of a stream may have media

    def _screen(self, prepared: Prepared, args: TrainingArguments, **options: Any) -> Screen:
        limit = args.max_length if getattr(args, "truncation_mode", "keep_start") == "keep_start" else None
        text_field = getattr(args, "dataset_text_field", "text")
        return Screen(
            self._task, prepared.renderer, text_field, limit, prepared.name, bad_rows=BadRows.of(args), **options
        )

    def _leave_to_collator(self, prepared: Prepared, dataset: Data, args: TrainingArguments) -> Data:
        assert self._collation is not None
        prepared.mode, prepared.renderer = (
            Mode.BATCHWISE,
            replace(prepared.renderer, beside_media=prepared.renderer.is_vlm),
        )
        if self._task is Task.KTO and not self._collation.gets_all:
            dataset = refuse_media(
                dataset, prepared.name, "KTO reads no video: pass its frames as `images`.", has_video
            )
        if not is_readable(dataset):  # a transform may be slow, and is run for each batch
            return dataset
        screen = self._screen(prepared, args, is_lenient=self._collation.is_subclass)
        return prepared.screen(screen, with_row_index(dataset), args.dataset_num_proc)

    def _leave_to_trainer(
        self, prepared: Prepared, dataset: Data, args: TrainingArguments, upstream: Upstream
    ) -> Data:
        """Take the tokens that the rows have, or that the trainer makes of rows that are the user's business."""
        if self._task is Task.KTO:
            return upstream(dataset, cuts=True)
        if self._task is not Task.DPO or prepared.is_own or "prompt_ids" not in column_names(dataset):
            dataset = upstream(dataset, cuts=False)
        if self._task is Task.SFT:
            return upstream(prepared.keep_whole(dataset), cuts=True)
        return prepared.screen(self._screen(prepared, args), dataset, args.dataset_num_proc)

    def _render(self, prepared: Prepared, dataset: Data, args: TrainingArguments, upstream: Upstream) -> Data:
        assert self._collation is not None
        task, names = self._task, column_names(dataset)
        if prepared.layout is not None and prepared.layout.is_chat:
            prepared.renderer = keeping_reasoning(prepared.renderer, dataset, prepared.name, task is Task.REWARD)
        needs_prompt = task is Task.KTO or (task is Task.DPO and self._collation.gets_all)
        if needs_prompt and "prompt" not in names:
            dataset = dataset.map(extract_prompt)
        if task is Task.KTO and "chosen" in names:
            dataset = unpair_preference_dataset(with_row_index(dataset))
        screen = self._screen(prepared, args, columns=task.tokens)
        if task is Task.DPO and not (self._collation.is_default or self._collation.encodes):
            screen.columns = task.tokens[:3]  # only trl's own collators know the masks
        if task is Task.SFT:
            screen.limit = None  # the trainer cuts its rows, or packs them
        dataset = prepared.screen(screen, dataset, args.dataset_num_proc)
        return upstream(dataset, cuts=True) if task.answers == 1 else dataset

    def _tokenize(self, prepared: Prepared, reading: Reading, args: TrainingArguments, upstream: Upstream) -> Data:
        assert self._collation is not None
        dataset, prepared.mode = reading.dataset, Mode.TOKENIZED
        if not is_readable(dataset):
            return upstream(dataset, cuts=True)
        names = column_names(dataset)
        prepared.is_own = "input_ids" not in names if self._task is Task.SFT else reading.has_text
        dataset = self._refusing_media(dataset, prepared.name, prepared.renderer.is_vlm)
        has_labels = self._task is Task.SFT and not _GIVEN_LABELS.isdisjoint(names)
        # The user's own collator may look for the EOS that the trainer adds to plain text
        wants_eos = self._collation.gets_all and not (reading.layout and reading.layout.is_chat)
        if has_labels or wants_eos or not reading.has_text:
            return self._leave_to_trainer(prepared, dataset, args, upstream)
        return self._render(prepared, dataset, args, upstream)

    def _prepare_rows(
        self,
        dataset: Data,
        processing_class: object,
        args: TrainingArguments,
        name: str,
        upstream: Upstream | None = None,
        is_formatted: bool = False,
    ) -> Prepared:
        """Without `upstream`, the rows are left for the collator to encode."""
        assert self._collation is not None
        prepared = Prepared(name, self._renderer(processing_class, args), dataset, dataset, dataset)
        if not self._collation.is_skipped and (upstream is not None or self._collation.encodes):
            reading = self._reading(dataset, name, self._reader(processing_class, args), is_formatted)
            self._surveyed, prepared.layout, prepared.warnings = None, reading.layout, reading.warnings
            if self._is_batchwise(reading.announced(), args, is_formatted):
                prepared.final = self._leave_to_collator(prepared, reading.dataset, args)
            elif upstream is not None:
                prepared.final = self._tokenize(prepared, reading, args, upstream)
        if hasattr(self, "train_dataset"):  # after construction, keep only what the trainer still holds
            held = [id(item) for item in self._named_datasets().values()]
            self._preparations = tuple(item for item in self._preparations if id(item.final) in held)
        self._preparations += (prepared,)
        return prepared

    def _prepare_media(self, dataset: Any, processing_class: object, args: TrainingArguments, name: str) -> Any:
        """Read and screen a dataset, or a dictionary of them, where the trainer prepares none because of images."""
        if not self._is_vision_dataset or self._collation is None or dataset is None or isinstance(dataset, str):
            return dataset
        if isinstance(dataset, dict):
            return {key: self._prepare_media(item, processing_class, args, key) for key, item in dataset.items()}
        return self._prepare_rows(dataset, processing_class, args, name).final

    def _named_datasets(self) -> dict[str, Data]:
        evals = self.eval_dataset
        named = {f"eval_{name}": item for name, item in evals.items()} if isinstance(evals, dict) else {"eval": evals}
        return {name: item for name, item in {"train": self.train_dataset, **named}.items() if item is not None}


def prepares_rows(prepare: Callable[..., Data]) -> Callable[..., Data]:
    """Decorates a trainer's `_prepare_dataset`, which is then left with what follows tokenizing."""

    @functools.wraps(prepare)
    def wrapper(self: RowHooks, *positional: Any, **named: Any) -> Data:
        if self._collation is None:
            return prepare(self, *positional, **named)
        given = inspect.signature(prepare).bind(self, *positional, **named).arguments

        def upstream(dataset: Data, cuts: bool) -> Data:
            arguments = given | {"dataset": dataset, "args": copy.copy(given["args"])}
            if not cuts:
                arguments["args"].max_length, arguments["args"].shuffle_dataset = None, False
            elif given.get("packing") is False and (cut := cut_at_end(dataset, given["args"])) is not None:
                arguments["dataset"], arguments["args"].max_length = cut, None
            if "packing" in given:
                arguments |= {"formatting_func": None} if cuts else {"packing": False}
            return prepare(**arguments)

        options = given["processing_class"], given["args"], given["dataset_name"], upstream
        prepared = self._prepare_rows(given["dataset"], *options, given.get("formatting_func") is not None)
        prepared.is_packed = prepared.mode is Mode.TOKENIZED and given.get("packing", False)
        return prepared.final

    return wrapper
