"""A model as a server would load it, and what it makes of some rows."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import is_peft_model, send_to_device
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from trl.trainer.sft_config import SFTConfig
from trl.trainer.utils import add_fused_lm_head, get_config_model_id

from ..adapters.folders import has_file, is_adapter_folder
from ..adapters.merging import merged
from ..adapters.stages import load_processor, load_stage
from ..common.isolation import forked_rng, swapped
from ..compute.passes.inference import inference_of
from ..compute.sharing.support import set_prefix_sharing, sharing_of
from ..data.example import digest
from ..tokens.collate import TRAINED, Batcher, joined
from ..tokens.positions import position_limit
from ..tokens.render import Encoded, Renderer
from .decoding import Answer, answering, batches_of, generation_config
from .journal import Journal
from .questions import Question
from .rows import EvalRows
from .versions import model_version


def is_reward_model(path: str) -> bool:
    """Raise a `ValueError` if there is no model at all."""
    name = "adapter_config.json" if is_adapter_folder(path) else "config.json"
    if not has_file(path, name):
        raise ValueError(f"There is no model or adapter at {path!r}. Give a stage's output folder, or a Hub id.")
    config = json.loads(Path(cached_file(path, name)).read_bytes())
    return config.get("task_type") == "SEQ_CLS" or "SequenceClassification" in str(config.get("architectures"))


def _merged_if_exact(model: PreTrainedModel) -> Any:
    """A merged LoRA is quicker, and in float32 the sum loses nothing."""
    config = model.active_peft_config if is_peft_model(model) else None
    is_lora = (
        config is not None and config.peft_type == "LORA" and not getattr(config, "alora_invocation_tokens", None)
    )
    is_float32 = all(weight.dtype == torch.float32 for weight in model.parameters())
    return merged(model, torch.float32) if is_lora and is_float32 and model.device.type == "cpu" else model


def _contents(rows: list[Encoded]) -> list[bytes]:
    sequences = ([(item.ids, item.trained) for item in row.sequences] for row in rows)
    media = ((row.example.media.images, row.example.media.videos) for row in rows)
    return list(map(digest, zip(sequences, media, strict=True)))


class Candidate:
    def __init__(self, path: str, args: SFTConfig, loading: dict[str, Any], journal: Journal, rows: EvalRows) -> None:
        self.path, self.args, self.journal = path, args, journal
        self.is_reward_model = is_reward_model(path)
        trust = {"trust_remote_code": args.trust_remote_code}
        options = trust | loading | ({"device_map": None} if args.world_size > 1 else {})
        self.model = load_stage(path, self.is_reward_model, **options).eval()
        if not self.is_reward_model:
            self.model = _merged_if_exact(self.model)
            add_fused_lm_head(self.model.get_base_model() if is_peft_model(self.model) else self.model)
        self.renderer = Renderer(load_processor(self.model, get_config_model_id(self.model.config), **trust))
        with swapped(self.model, is_quantized=False):  # `Trainer` refuses a quantized model, which it could not train
            self.trainer = transformers.Trainer(self.model, args)  # it puts the model on its device
        self.version = model_version(path), loading, rows.media
        self.shares = args.prefix_sharing and self._try_sharing(rows.has_media)

    def _try_sharing(self, has_media: bool) -> bool:
        """Share prefixes if that is exact for this model."""
        with suppress(ValueError):
            set_prefix_sharing(self.trainer, [self.model], True, has_media)
            if sharing := sharing_of(self.model):
                sharing.try_out(self.model.device)
                return not sharing.is_off
        set_prefix_sharing(self.trainer, [self.model], False)
        return False

    def _refuse_long(self, rows: list[Encoded], new_tokens: int = 0) -> None:
        limit = position_limit(self.model)
        for index, row in enumerate(rows if limit else ()):
            length = max(len(sequence.ids) for sequence in row.sequences)
            if limit and length + new_tokens > limit:
                more = f", and up to {new_tokens:,} are to be generated" if new_tokens else ""
                remedy = (
                    "Shorten the row, or lower `max_new_tokens` in --generation_kwargs." if more else "Shorten it."
                )
                raise ValueError(
                    f"Row {index} has {length:,} tokens{more}, but {self.path} reads only {limit:,}. {remedy}"
                )

    @torch.no_grad()
    def _each_sequence(
        self, label: str, rows: list[Encoded], score: Callable[[dict[str, Any], Tensor], list[Any]]
    ) -> list[list[Any]]:
        """`score` takes the model's inputs and the mask of what is scored, and returns a result for each sequence."""
        self._refuse_long(rows)

        def work(number: int, batch: list[int]) -> list[list[Any]]:
            tokens, media = Batcher(self.renderer)([rows[index] for index in batch], batch)
            media = {name: joined([value] * len(rows[0].sequences)) for name, value in media.items()}
            inputs = send_to_device(tokens | media, self.model.device) | ({"use_cache": False} if self.shares else {})
            scored = inputs.pop(TRAINED)
            with inference_of(self.trainer).scoring(self.model):
                results = score(inputs, scored)
            return [results[place :: len(batch)] for place in range(len(batch))]

        order = sorted(range(len(rows)), key=lambda index: -len(rows[index].sequences[0].ids))
        size = self.args.per_device_eval_batch_size
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        return self.journal.run(label, (self.version, _contents(rows)), batches, work)

    def log_probs(self, rows: list[Encoded]) -> list[list[tuple[float, int]]]:
        """For each sequence of each row, return the log-probability of its scored tokens, and their number."""

        def score(inputs: dict[str, Any], scored: Tensor) -> list[tuple[float, int]]:
            labels = inputs["input_ids"].masked_fill(~scored, -100)
            logps = self.model(**inputs, labels=labels, fused_lm_head=True).log_probs.float().sum(1)
            return list(zip(logps.tolist(), scored[:, 1:].sum(1).tolist(), strict=True))

        return self._each_sequence("Scoring", rows, score)

    def rewards(self, rows: list[Encoded]) -> list[list[float]]:
        """Return a reward model's score for each sequence of each row."""
        tokenizer = self.renderer.tokenizer
        pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self.model.config.get_text_config().pad_token_id = pad_id
        return self._each_sequence("Rewarding", rows, lambda inputs, _: self.model(**inputs).logits[:, 0].tolist())

    def answers(self, questions: list[Question], count: int = 1) -> list[Answer]:
        """Return `count` answers to each question in turn. They stop only where the saved model does."""
        given: Any = self.args.generation_kwargs
        kwargs = {"eos_token_id": self.model.generation_config.eos_token_id} | (given or {})
        prompts = [question.encoded for question in questions]
        batches = batches_of(questions, max(self.args.per_device_eval_batch_size // count, 1))
        with swapped(self.args, generation_kwargs=kwargs), answering(self.trainer, self.renderer, questions) as answer:
            self._refuse_long(prompts, generation_config(self.trainer, self.renderer.tokenizer).max_new_tokens)

            def work(number: int, batch: list[int]) -> list[list[dict[str, Any]]]:
                # A seed for each batch makes the samples the same on any number of processes, and after a kill
                with forked_rng(self.args.device, self.args.seed + number):
                    answers = list(map(asdict, answer([index for index in batch for _ in range(count)])))
                return [answers[start : start + count] for start in range(0, len(answers), count)]

            key = self.version, _contents(prompts), kwargs, count, self.args.seed
            groups = self.journal.run("Generating", key, batches, work)
        return [Answer(**fields) for group in groups for fields in group]
