"""Give GRPO and RLOO the prompts that the other trainers are taught on."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from accelerate.utils import send_to_device
from datasets import IterableDataset
from transformers import ProcessorMixin, Trainer, TrainingArguments

from trl.trainer.utils import global_then_local_main_first

from ..data.bad_rows import BadRows
from ..data.example import COLUMNS, Content, Example
from ..data.layouts.known import best_layout, known_layouts
from ..data.layouts.reader import Reader
from ..data.layouts.storage import Data, column_names, each_dataset, is_readable
from ..data.media.loading import load_image
from ..data.media.rows import MEDIA_COLUMNS, Row, has_video
from ..data.media.scanning import NEEDS_VISION_MODEL, naming_row, refuse_media, with_columns
from ..data.task import Task
from ..tokens.collate import TOKEN_TYPES, Batcher, joined, process
from ..tokens.render import Encoded, ProcessingClass, Renderer
from ..tokens.screen import screened_prompts


_GIVEN = "trl_given_"  # before the name of a copy of a column that reading may change
_CHANGED = ("tools", "chat_template_kwargs", "history", "video", "videos")
VIDEOS = "videos"  # the key under which a batch has each row's video inputs


def _copies(names: list[str], row: Row) -> Row:
    return {f"{_GIVEN}{name}": row[name] for name in names}


def _with_copies(dataset: Data, reader: Reader) -> Data:
    settled = {name for pair in (reader.columns or {}).items() for name in pair} - {"prompt"}
    names = [name for name in column_names(dataset) if name in (*_CHANGED, *settled)]
    if not names:
        return dataset
    if isinstance(dataset, IterableDataset):
        return dataset.map(partial(_copies, names))
    return with_columns(dataset, dataset.select_columns(names).rename_columns({n: f"{_GIVEN}{n}" for n in names}))


def _as_given(row: Row) -> dict[str, Any]:
    """A row as it was passed, with its `prompt` as it was read."""
    given = {name.removeprefix(_GIVEN): value for name, value in row.items() if name.startswith(_GIVEN)}
    return {name: value for name, value in row.items() if not name.startswith(_GIVEN)} | given


def _is_of_video(name: str) -> bool:
    return "video" in name or name == "second_per_grid_ts"


def _tool_name(tool: Any) -> str:
    return tool.get("function", tool).get("name") if isinstance(tool, dict) else tool.__name__


@dataclass
class _Generating:
    """The rows that are being generated from, and what their prompts need in a forward pass."""

    rows: list[Row]
    examples: list[Example]
    inputs: dict[str, Any] = field(default_factory=dict)


class Prompts:
    """Reads and renders a trainer's prompts. It does nothing until it has read a dataset, or where rollouts bring their own."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.has_read = False
        self.videos: list[dict[str, Any]] | None = None  # the inputs of each row that is being scored
        self._batch: _Generating | None = None

    def read(self, dataset: Data, name: str, processing_class: object, args: TrainingArguments) -> Data:
        """Return a dataset, or a dictionary of them, with a `prompt` column in trl's format."""
        return each_dataset(partial(self._read, processing_class, args), dataset, name)

    def _read(self, processing_class: object, args: TrainingArguments, dataset: Data, name: str) -> Data:
        if not is_readable(dataset):
            return dataset
        is_vlm, names = isinstance(processing_class, ProcessorMixin), column_names(dataset)
        reader = Reader.of(Task.GRPO, args, processing_class)
        has_layout = args.dataset_columns or best_layout(known_layouts(Task.GRPO), names, ())
        has_environment = getattr(self.trainer, "environment_factories", None) is not None
        if has_environment and "prompt" not in names and not args.dataset_columns:
            return dataset  # the environment writes the prompt
        has_rollouts = getattr(self.trainer, "rollout_func", None) is not None
        if has_rollouts and ("prompt" in names or not has_layout) and not args.dataset_columns:
            return dataset
        self.has_read = True
        with global_then_local_main_first():
            reading = reader(_with_copies(dataset, reader), name)
        dataset = reading.announced()
        if has_rollouts:
            return dataset
        if reading.layout is not None and reading.layout.is_chat:
            with naming_row(0, name):
                Renderer(processing_class).refuse_no_template()
        if not is_vlm:
            dataset = refuse_media(dataset, name, NEEDS_VISION_MODEL)
        elif args.use_vllm or getattr(self.trainer, "tools", None):
            remedy = "Video does not go with vLLM or `tools`: pass its frames as `images`."
            dataset = refuse_media(dataset, name, remedy, has_video)
        bad_rows = BadRows.of(args)
        # What the trainer or an environment adds to a prompt may be what makes the template take it
        is_completed_later = args.chat_template_kwargs or has_environment
        if is_completed_later and not bad_rows.skips:
            return dataset
        with global_then_local_main_first():
            return screened_prompts(dataset, Renderer(processing_class), name, bad_rows)

    def collated_columns(self) -> list[str]:
        return list(COLUMNS) if self.has_read else []

    def begin_batch(self, rows: list[Row]) -> list[Row]:
        """Return the rows with a placeholder in the prompt for each image, and the images decoded in `images`."""
        self._batch = self.videos = None
        if not self.has_read or not all("prompt" in row for row in rows):
            return rows
        if getattr(self.trainer, "rollout_func", None) is not None:
            return list(map(_as_given, rows))
        with naming_row(None):
            examples = [Example.from_row(row, self.trainer.processing_class, Task.GRPO) for row in rows]
            images = [list(map(load_image, example.media.images)) for example in examples]
        self._batch = _Generating(list(map(_as_given, rows)), examples)
        result: list[Row] = []
        for row, example, own in zip(self._batch.rows, examples, images, strict=True):
            row = {name: value for name, value in row.items() if name not in ("image", "images")}
            result.append(row | {"prompt": example.prompt} | ({"images": own} if any(images) else {}))
        return result

    def reward_columns(self, rows: list[Row]) -> list[Row]:
        """Put back the media columns that `begin_batch` changed."""
        if self._batch is None or len(rows) != len(self._batch.rows):
            return rows
        texts = [{name: value for name, value in row.items() if name not in MEDIA_COLUMNS} for row in rows]
        return [{**given, **text} for given, text in zip(self._batch.rows, texts, strict=True)]

    def with_row_tools(
        self, texts: list[str], conversations: list[Row], processing_class: ProcessingClass
    ) -> list[str]:
        """Render again, for a reward model, the conversations whose rows have `tools` or `chat_template_kwargs`."""
        if self._batch is None or len(texts) != len(self._batch.rows):
            return texts
        result = []
        for text, conversation, example in zip(texts, conversations, self._batch.examples, strict=True):
            own = {key: value for key, value in example.template_kwargs.items() if value is not None}
            kwargs = self.trainer.chat_template_kwargs | own
            result.append(Renderer(processing_class).render(conversation["messages"], **kwargs) if own else text)
        return result

    def _example(self, prompt: Content, position: int) -> Example:
        """
        Make the example for a prompt that is about to be generated from.

        The trainer has put the images into `prompt`, and an environment may have added to it.
        """
        assert self._batch is not None
        read = self._batch.examples[position]
        example = Example.from_row(
            {"prompt": prompt, "videos": read.media.videos}, self.trainer.processing_class, Task.GRPO
        )
        tools = getattr(self.trainer, "tools", None) or []
        if getattr(self.trainer, "environment_factories", None) is not None:
            tools = self.trainer._env_tools[self.trainer._batch_environments[position]]
        names = list(map(_tool_name, tools))
        tools = [*tools, *(tool for tool in read.template_kwargs["tools"] or () if _tool_name(tool) not in names)]
        kwargs = self.trainer.chat_template_kwargs | read.template_kwargs | {"tools": tools or None}
        return replace(example, template_kwargs=kwargs)

    def _video_inputs(self, renderer: Renderer, row: Encoded) -> dict[str, Any]:
        if not row.example.media.videos:
            return {}
        _, inputs = process(renderer, [row], [row.example.media.decode(self.trainer.processing_class)])
        if "pixel_values_videos" not in inputs:
            raise ValueError(f"{self.trainer._name} cannot train this model on video. Pass the frames as `images`.")
        return {name: value for name, value in inputs.items() if _is_of_video(name)}

    def render(self, prompts: list[Any]) -> tuple[list[list[int]], list[Any] | None, dict[str, Any]] | None:
        """Return what `_tokenize_prompts` does, or `None` for prompts that are not those of a batch of rows."""
        if self._batch is None or len(prompts) != len(self._batch.rows):
            return None
        renderer = Renderer(self.trainer.processing_class, getattr(self.trainer, "chat_template", None))
        examples = list(map(self._example, prompts, range(len(prompts))))
        if not any(example.media for example in examples):
            return [row.sequences[0].ids for row in renderer.prompts(examples)], None, {}
        renderer.beside_media = True
        rows = renderer.prompts(examples)
        tokens, media = Batcher(renderer, padding_side="left")(rows, [None] * len(rows))
        types = {name: tokens[name] for name in TOKEN_TYPES if name in tokens}
        self._batch.inputs = types | {name: value for name, value in media.items() if not _is_of_video(name)}
        if any(example.media.videos for example in examples):
            self.videos = [self._video_inputs(renderer, row) for row in rows]
        unpadded = {
            name: [row[mask.bool()].tolist() for row, mask in zip(tokens[name], tokens["attention_mask"], strict=True)]
            for name in ("input_ids", *types)
        }
        blank: list[Any] | None = None if self.trainer.args.use_vllm else []
        images = [example.media.images or blank for example in examples]
        return unpadded.pop("input_ids"), images if any(images) else None, unpadded | media

    def rendered_inputs(self) -> dict[str, Any]:
        return {} if self._batch is None else send_to_device(self._batch.inputs, self.trainer.args.device)

    def end_batch(self) -> dict[str, Any]:
        """What the scored batch has to carry to the steps that train on it."""
        self._batch = None
        return {} if self.videos is None else {VIDEOS: self.videos}

    def with_own_media(self, inputs: dict[str, Any], start: int, end: int) -> dict[str, Any]:
        """Give some rows of the batch that is being scored their videos, and no image inputs if they have no image."""
        if "pixel_values" in inputs and not len(inputs["pixel_values"]):
            inputs = {name: value for name, value in inputs.items() if not name.startswith(("pixel", "image"))}
        rows = [row for row in (self.videos or ())[start:end] if row]
        videos = {name: joined([row[name] for row in rows]) for name in (rows[0] if rows else ())}
        return inputs | send_to_device(videos, self.trainer.args.device)
