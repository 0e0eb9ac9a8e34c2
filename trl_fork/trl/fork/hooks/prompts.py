"""Give GRPO and RLOO the prompts that the other trainers are taught on."""

import functools
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import ProcessorMixin, Trainer, TrainingArguments

from trl.trainer.utils import global_then_local_main_first

from ..checkpoints.finite import refuse_infinite_rewards
from ..checks.labels.prompts import PromptRules
from ..common.findings import Findings
from ..common.origins import ORIGIN, Origin, naming
from ..common.wrapping import Function, around
from ..data.dataset import Data, Row, column_names, each_dataset, is_readable
from ..data.example import COLUMNS, Content, Example, digest, with_system
from ..data.layouts.known import as_passed, best_layout, known_layouts
from ..data.layouts.reader import Reader
from ..data.media.loading import load_image
from ..data.media.rows import MEDIA_COLUMNS, has_video
from ..data.media.scanning import NEEDS_VISION_MODEL, refuse_media
from ..data.task import Task
from ..evaluation.responses import ResponseParser
from ..tokens.collate import process
from ..tokens.encoder import Encoder
from ..tokens.render import Encoded, ProcessingClass, Renderer
from ..tokens.screen import screened_prompts
from .pixels import PIXELS, RowMedia, types_by_id


def _tool_name(tool: Any) -> str:
    return tool.get("function", tool).get("name") if isinstance(tool, dict) else tool.__name__


@dataclass
class _Generating:
    """The rows that are being generated from."""

    rows: list[Row]
    examples: list[Example]
    media: list[RowMedia] | None = None  # once they are rendered
    prompt_ids: list[list[int]] | None = None


class Prompts:
    """Reads and renders a trainer's prompts. It does nothing until it has read a dataset, or where rollouts bring their own."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.has_read = False
        self.findings: dict[str, Findings] = {}  # by the dataset's name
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
        if has_rollouts and ("prompt" in names or not has_layout) and not args.dataset_columns and ORIGIN not in names:
            return dataset
        self.has_read = True
        findings = self.findings[name] = Findings.of(args, name)
        with global_then_local_main_first():
            dataset = reader(dataset, findings).dataset
        if has_rollouts:
            return dataset
        if not is_vlm:
            dataset = refuse_media(dataset, name, NEEDS_VISION_MODEL)
        elif args.use_vllm or getattr(self.trainer, "tools", None):
            remedy = "Video does not go with vLLM or `tools`: pass its frames as `images`."
            dataset = refuse_media(dataset, name, remedy, has_video)
        if has_environment and not findings.skips:  # what it adds to a prompt may be what makes the template take it
            return dataset
        encoder = self.encoder(processing_class, args)
        rules = None if args.check_dataset_labels is False else PromptRules(encoder.renderer)
        with global_then_local_main_first():
            return screened_prompts(dataset, encoder, rules, findings)

    def encoder(self, processing_class: object, args: TrainingArguments) -> Encoder:
        renderer = Renderer(processing_class, getattr(self.trainer, "chat_template", None))
        kwargs = {"tools": getattr(self.trainer, "tools", None) or None} | (args.chat_template_kwargs or {})
        return Encoder(Task.GRPO, renderer, system_prompt=args.system_prompt, template_kwargs=kwargs)

    def collated_columns(self) -> list[str]:
        return [*COLUMNS, ORIGIN] if self.has_read else []

    def begin_batch(self, rows: list[Row]) -> list[Row]:
        """Return the rows with a placeholder in the prompt for each image, and the images decoded in `images`."""
        self._batch = None
        if not self.has_read or not all("prompt" in row for row in rows):
            return rows
        rows = [with_system(row, self.trainer.args.system_prompt) for row in rows]
        if getattr(self.trainer, "rollout_func", None) is not None:
            return list(map(as_passed, rows))
        examples, images = [], []
        for row in rows:
            with naming(Origin.of(row)):
                examples.append(Example.from_row(row, self.trainer.processing_class, Task.GRPO))
                images.append(list(map(load_image, examples[-1].media.images)))
        self._batch = _Generating(list(map(as_passed, rows)), examples)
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

    @functools.cached_property
    def _parser(self) -> ResponseParser:
        return ResponseParser(Renderer(self.trainer.processing_class))

    def with_calls(self, completions: list[Any], ids: list[list[int]]) -> list[Any]:
        """Keep special tokens and parse calls, unless the trainer has done so, by the tokenizer's format or for its tools."""
        batch = self._batch
        if batch is None or len(batch.prompt_ids or ()) != len(ids) or getattr(self.trainer, "tools", None):
            return completions
        are_chats = [not isinstance(completion, str) for completion in completions]
        if all(are_chats) and getattr(self._parser.renderer.tokenizer, "response_template", None) is not None:
            if not any(row.get("tools") for row in batch.rows):
                return completions
        return list(map(self._parser.for_rewards, are_chats, batch.rows, ids, batch.prompt_ids or ()))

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
        with naming(None):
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
        self._batch.prompt_ids = [row.sequences[0].ids for row in rows]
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


@around
def reads_prompts(generate: Function, trainer: Trainer, inputs: list[Row]) -> dict[str, Any]:
    """Decorates `_generate_and_score_completions`."""
    batch = generate(trainer, trainer._trl_prompts.begin_batch(inputs))
    trainer._trl_prompts.end_batch()
    refuse_infinite_rewards(trainer._logs["rewards"], trainer._logs["prompt"], trainer.state.global_step + 1)
    if "images" in batch and all(isinstance(row, RowMedia) for row in batch["images"]):
        batch[PIXELS] = [row.inputs for row in batch["images"]]
    return batch


@around
def renders_prompts(tokenize: Function, trainer: Trainer, prompts: list[Any]) -> Any:
    """Decorates `_tokenize_prompts`, which is then left with the prompts that are not those of rows."""
    return trainer._trl_prompts.render(prompts) or tokenize(trainer, prompts)
