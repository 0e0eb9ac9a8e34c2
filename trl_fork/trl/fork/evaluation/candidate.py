"""A model as a server would load it, and what it makes of some rows."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model, send_to_device
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin
from transformers.utils import cached_file

from trl.trainer.utils import add_fused_lm_head, get_config_model_id

from ..adapters.loading import has_file, is_adapter_folder
from ..adapters.merging import Rounding, merged
from ..adapters.stages import load_processor, load_stage
from ..adapters.tokens import add_stop_token, end_of_turn
from ..checks.labels.text_rules import TextRules
from ..common.isolation import generating
from ..common.origins import Origin
from ..compute.keeping import Kept, keeping_images
from ..compute.layers import fast_layers
from ..compute.passes.cutting import Budget
from ..compute.passes.inference import Inference
from ..compute.sharing.support import set_prefix_sharing, sharing_of
from ..data.example import digest
from ..data.media.options import limit_media
from ..data.task import Task
from ..tokens.collate import TRAINED, Batcher, joined
from ..tokens.encoder import Encoder
from ..tokens.fitting import position_limit
from ..tokens.render import Encoded, Renderer
from .decoding import Answer, Decoder, generation_config
from .loop import Loop
from .questions import Question
from .rows import EvalRows
from .versions import model_version


Origins = Sequence[Origin | None]


def is_reward_model(path: str) -> bool:
    """Raise a `ValueError` if there is no model at all."""
    name = "adapter_config.json" if is_adapter_folder(path) else "config.json"
    if not has_file(path, name):
        raise ValueError(f"There is no model or adapter at {path!r}. Give a stage's output folder, or a Hub id.")
    config = json.loads(Path(cached_file(path, name)).read_bytes())
    return config.get("task_type") == "SEQ_CLS" or "SequenceClassification" in str(config.get("architectures"))


def sees_images(path: str) -> bool:
    return any(has_file(path, f"{name}_config.json") for name in ("processor", "preprocessor"))


def _merged_if_exact(model: PreTrainedModel) -> Any:
    """A merged LoRA is quicker, and in float32 the sum loses nothing."""
    config = model.active_peft_config if is_peft_model(model) else None
    is_lora = (
        config is not None and config.peft_type == "LORA" and not getattr(config, "alora_invocation_tokens", None)
    )
    is_float32 = all(weight.dtype == torch.float32 for weight in model.parameters())
    return merged(model, Rounding(torch.float32)) if is_lora and is_float32 and model.device.type == "cpu" else model


def _contents(rows: list[Encoded]) -> list[bytes]:
    sequences = ([(item.ids, item.trained) for item in row.sequences] for row in rows)
    media = ((row.example.media.images, row.example.media.videos) for row in rows)
    return list(map(digest, zip(sequences, media, strict=True)))


@dataclass
class Serving:
    """
    How models are run. `loading` are arguments of `from_pretrained`, and `budget` the most tokens of a pass.

    `chat_template` takes the place of each language model's own, and `accepted` are codes of findings.
    """

    loop: Loop
    loading: dict[str, Any]
    batch_size: int
    generation_kwargs: dict[str, Any]
    shares_prefixes: bool
    budget: int | None
    chat_template: str | None = None
    accepted: Collection[str] = ()
    max_pixels: int | None = None
    video_fps: float | None = None
    first: ProcessorMixin | None = None  # that of the model which a baseline is compared with
    kept: Kept = field(default_factory=Kept)

    def show_media_alike(self, processor: ProcessorMixin, config: Any) -> None:
        limit_media(processor, config, self.max_pixels, self.video_fps)
        self.first = self.first or processor
        if type(processor) is type(self.first):
            names = vars(self.first).keys() & {"image_processor", "video_processor", "image_seq_len"}
            vars(processor).update({name: getattr(self.first, name) for name in names})

    @contextmanager
    def running(self, model: PreTrainedModel) -> Iterator[None]:
        with fast_layers(model, fuses_norms=False), keeping_images(model, self.kept):
            yield


class Candidate:
    def __init__(self, path: str, serving: Serving, rows: EvalRows) -> None:
        self.path, self.serving, self.loop = path, serving, serving.loop
        self.is_reward_model = is_reward_model(path)
        place = {"device_map": {"": self.loop.device}} if self.loop.replicas > 1 else {}
        self.model = load_stage(path, self.is_reward_model, **serving.loading, **place).eval()
        if not self.is_reward_model:
            self.model = _merged_if_exact(self.model)
            add_fused_lm_head(self.model.get_base_model() if is_peft_model(self.model) else self.model)
        self.model.requires_grad_(False)
        trust = serving.loading["trust_remote_code"]
        processor = load_processor(self.model, get_config_model_id(self.model.config), trust_remote_code=trust)
        if serving.chat_template is not None and not self.is_reward_model:
            processor.chat_template = serving.chat_template
            add_stop_token(self.model, end_of_turn(processor))
        if isinstance(processor, ProcessorMixin):
            serving.show_media_alike(processor, self.model.config)
        self.renderer = Renderer(processor)
        self.renderer.beside_media = self.renderer.is_vlm and rows.has_media
        self.inference = Inference(Budget.of(serving.budget))
        seeing = rows.media, repr(getattr(processor, "image_processor", None)), serving.video_fps
        self.version = model_version(path), serving.loading, *seeing
        self.shares = serving.shares_prefixes and self._try_sharing(rows.has_media)

    def _try_sharing(self, has_media: bool) -> bool:
        """Share prefixes if that is exact for this model."""
        with suppress(ValueError):
            set_prefix_sharing(None, [self.model], True, has_media)
            if sharing := sharing_of(self.model):
                sharing.try_out(self.model.device)
                return True
        set_prefix_sharing(None, [self.model], False)
        return False

    def _refuse_long(self, rows: list[Encoded], origins: Origins, new_tokens: int = 0) -> None:
        limit = position_limit(self.model)
        for row, origin in zip(rows, origins, strict=True):
            length = max(len(sequence.ids) for sequence in row.sequences)
            if limit and length + new_tokens > limit:
                more = f", and up to {new_tokens:,} are to be generated" if new_tokens else ""
                remedy = (
                    "Shorten the row, or lower `max_new_tokens` in --generation_kwargs." if more else "Shorten it."
                )
                raise ValueError(
                    f"{origin} has {length:,} tokens{more}, but {self.path} reads only {limit:,}. {remedy}"
                )

    def _refuse_lost(self, rows: list[Encoded], origins: Origins) -> None:
        """A model that is not shown all of a row cannot be compared with one that is."""
        if self.is_reward_model or "content_lost" in self.serving.accepted:
            return
        rules = TextRules(Encoder(Task.SFT, self.renderer))
        for row, origin in zip(rows, origins, strict=True):
            for fault in rules.lost(row):
                remedy = "Give --chat_template_path, or --accept_label_findings content_lost."
                raise ValueError(f"{origin}: with {self.path}, {fault.cause} {remedy}")

    @torch.no_grad()
    def _each_sequence(
        self, label: str, rows: list[Encoded], origins: Origins, score: Callable[[dict[str, Any], Tensor], list[Any]]
    ) -> list[list[Any]]:
        """`score` takes the model's inputs and the mask of what is scored, and returns a result for each sequence."""
        self._refuse_long(rows, origins)
        self._refuse_lost(rows, origins)

        def work(batch: list[int]) -> list[list[Any]]:
            tokens, media = Batcher(self.renderer)(
                [rows[index] for index in batch], [origins[index] for index in batch]
            )
            media = {name: joined([value] * len(rows[0].sequences)) for name, value in media.items()}
            inputs = send_to_device(tokens | media, self.model.device) | ({"use_cache": False} if self.shares else {})
            scored = inputs.pop(TRAINED)
            with self.inference.scoring(self.model):
                results = score(inputs, scored)
            return [results[place :: len(batch)] for place in range(len(batch))]

        order = sorted(range(len(rows)), key=lambda index: -len(rows[index].sequences[0].ids))
        size = self.serving.batch_size
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        with self.serving.running(self.model):
            return self.loop.run(label, batches, work, (self.version, _contents(rows)))

    def log_probs(self, rows: list[Encoded], origins: Origins) -> list[list[tuple[float, int]]]:
        """For each sequence of each row, return the log-probability of its scored tokens, and their number."""

        def score(inputs: dict[str, Any], scored: Tensor) -> list[tuple[float, int]]:
            labels = inputs["input_ids"].masked_fill(~scored, -100)
            logps = self.model(**inputs, labels=labels, fused_lm_head=True).log_probs.float().sum(1)
            return list(zip(logps.tolist(), scored[:, 1:].sum(1).tolist(), strict=True))

        return self._each_sequence("Scoring", rows, origins, score)

    def rewards(self, rows: list[Encoded], origins: Origins) -> list[list[float]]:
        """Return a reward model's score for each sequence of each row."""
        tokenizer = self.renderer.tokenizer
        pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self.model.config.get_text_config().pad_token_id = pad_id
        return self._each_sequence(
            "Rewarding", rows, origins, lambda inputs, _: self.model(**inputs).logits[:, 0].tolist()
        )

    def answers(self, questions: list[Question], count: int = 1) -> list[Answer]:
        """Return `count` answers to each question in turn. They stop only where the saved model does."""
        kwargs = {"eos_token_id": self.model.generation_config.eos_token_id} | self.serving.generation_kwargs
        config = generation_config(self.model, self.renderer.tokenizer, kwargs)
        prompts, origins = [question.encoded for question in questions], [question.origin for question in questions]
        self._refuse_long(prompts, origins, config.max_new_tokens)
        self._refuse_lost(prompts, origins)
        decoder = Decoder(self.model, self.renderer, config, self.inference, self.loop, self.serving.batch_size)
        with generating(None, self.model, config), self.serving.running(self.model):
            return decoder.answers(questions, count, (self.version, _contents(prompts), kwargs, count))
