"""Give GRPO and RLOO the prompts that the other trainers are taught on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from datasets import IterableDataset
from transformers import ProcessorMixin, Trainer, TrainingArguments

from trl.trainer.utils import global_then_local_main_first

from ..checkpoints.finite import refuse_infinite_rewards
from ..data.bad_rows import BadRows
from ..data.example import COLUMNS, Content, Example, digest
from ..data.layouts.known import best_layout, known_layouts
from ..data.layouts.reader import Reader
from ..data.layouts.storage import Data, column_names, each_dataset, is_readable
from ..data.media.loading import load_image
from ..data.media.rows import MEDIA_COLUMNS, Row, has_video
from ..data.media.scanning import NEEDS_VISION_MODEL, naming_row, refuse_media, with_columns
from ..data.task import Task
from ..tokens.collate import process
from ..tokens.render import Encoded, ProcessingClass, Renderer
from ..tokens.screen import screened_prompts
from .pixels import PIXELS, RowMedia, types_by_id


_GIVEN = "trl_given_"  # before the name of a copy of a column that reading may change
_CHANGED = ("tools", "chat_template_kwargs", "history", "video", "videos")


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


def _tool_name(tool: Any) -> str:
    return tool.get("function", tool).get("name") if isinstance(tool, dict) else tool.__name__


@dataclass
class _Generating:
    """The rows that are being generated from."""

    rows: list[Row]
    examples: list[Example]
    media: list[RowMedia] | None = None  # once they are rendered


class Prompts:
    """Reads and renders a trainer's prompts. It does nothing until it has read a dataset, or where rollouts bring their own."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.has_read = False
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
        self._batch = None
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

    def _processed(self, renderer: Renderer, row: Encoded) -> tuple[list[int], RowMedia]:
        media = row.example.media
        if not media:
            return row.sequences[0].ids, RowMedia([], {})
        with naming_row(None):
            (per_token,), inputs = process(renderer, [row], [media.decode(self.trainer.processing_class)])
        if media.videos and "pixel_values_videos" not in inputs:
            raise ValueError(f"{self.trainer._name} cannot train this model on video. Pass the frames as `images`.")
        ids = per_token["input_ids"]
        return ids.tolist(), RowMedia(media.images, inputs | types_by_id(ids, per_token))

    def render(self, prompts: list[Any]) -> tuple[list[list[int]], list[RowMedia] | None] | None:
        """Return what `_tokenize_prompts` does, or `None` for prompts that are not those of a batch of rows."""
        if self._batch is None or len(prompts) != len(self._batch.rows):
            return None
        renderer = Renderer(self.trainer.processing_class, getattr(self.trainer, "chat_template", None))
        examples = list(map(self._example, prompts, range(len(prompts))))
        renderer.beside_media = any(example.media for example in examples)
        rows = renderer.prompts(examples)
        if not renderer.beside_media:
            return [row.sequences[0].ids for row in rows], None
        keys = list(map(_key, rows))  # which are equal for the copies of a prompt
        processed = {key: self._processed(renderer, row) for key, row in dict(zip(keys, rows, strict=True)).items()}
        self._batch.media = [processed[key][1] for key in keys]
        return [list(processed[key][0]) for key in keys], self._batch.media

    def rendered_media(self) -> list[RowMedia] | None:
        return None if self._batch is None else self._batch.media

    def end_batch(self) -> None:
        self._batch = None


def _key(row: Encoded) -> object:
    media = row.example.media
    videos = [video if isinstance(video, str) else id(video) for video in media.videos]
    return row.sequences[0].text, digest([[image, getattr(image, "size", None)] for image in media.images]), *videos


def reads_prompts(generate: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Decorates `_generate_and_score_completions`."""

    @functools.wraps(generate)
    def wrapper(trainer: Trainer, inputs: list[Row]) -> dict[str, Any]:
        batch = generate(trainer, trainer._trl_prompts.begin_batch(inputs))
        trainer._trl_prompts.end_batch()
        refuse_infinite_rewards(trainer._logs["rewards"], trainer._logs["prompt"], trainer.state.global_step + 1)
        if "images" in batch and all(isinstance(row, RowMedia) for row in batch["images"]):
            batch[PIXELS] = [row.inputs for row in batch["images"]]
        return batch

    return wrapper


def renders_prompts(tokenize: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `_tokenize_prompts`, which is then left with the prompts that are not those of rows."""

    @functools.wraps(tokenize)
    def wrapper(trainer: Trainer, prompts: list[Any]) -> Any:
        return trainer._trl_prompts.render(prompts) or tokenize(trainer, prompts)

    return wrapper
