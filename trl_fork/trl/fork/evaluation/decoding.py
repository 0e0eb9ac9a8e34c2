"""Generate one answer for each question, in batches of similar length, on however many processes there are."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..common.isolation import stop_token_ids
from ..compute.passes.inference import Inference
from ..data.example import Content
from ..data.layouts.turns import reasoning_of
from ..tokens.collate import TRAINED, Batcher
from ..tokens.render import Renderer
from .loop import Loop
from .metrics import scored_text
from .questions import Question
from .responses import ResponseParser


DEFAULT_MAX_NEW_TOKENS = 256


@dataclass
class Answer:
    """
    `ids` end with the stop token, if there was one. `text` has neither that nor the `reasoning`. `completion` is the
    answer as a row to train on has it.
    """

    ids: list[int]
    text: str
    completion: Content
    hit_limit: bool = False
    reasoning: str | None = None


def generation_config(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, given: Any) -> GenerationConfig:
    """Greedy decoding with the model's stop tokens, changed only by the user's `generation_kwargs`."""
    kwargs = dict(given or {})
    if unknown := sorted(kwargs.keys() - vars(GenerationConfig()).keys()):
        raise ValueError(f"Unknown `generation_kwargs` {unknown}. They must be options of `GenerationConfig`.")
    for key in kwargs.keys() & {"max_length", "min_length"}:
        raise ValueError(f"`{key}` in `generation_kwargs` counts a batch's padding. Use `{key[:3]}_new_tokens`.")
    if kwargs.get("num_return_sequences", 1) != 1:
        raise ValueError("`num_return_sequences` in `generation_kwargs` must be 1: each row is scored once.")
    stops = stop_token_ids(model, tokenizer)
    pad_token_id = stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    defaults: dict[str, Any] = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, "do_sample": False, "use_cache": True}
    defaults |= {"eos_token_id": stops, "pad_token_id": pad_token_id}
    return GenerationConfig(**defaults | kwargs | {"return_dict_in_generate": False})


def _inputs(renderer: Renderer, questions: list[Question]) -> dict[str, Any]:
    rows, origins = [question.encoded for question in questions], [question.origin for question in questions]
    inputs, media = Batcher(renderer, padding_side="left")(rows, origins)
    del inputs[TRAINED]
    if not rows[0].example.media:
        # A repetition penalty sees the padding, so each row is padded with a token that it has anyway
        first_tokens = torch.tensor([question.prompt.ids[:1] for question in questions])
        inputs["input_ids"] = torch.where(inputs["attention_mask"].bool(), inputs["input_ids"], first_tokens)
    return inputs | media


def _answer(ids: list[int], config: GenerationConfig, question: Question, parser: ResponseParser) -> Answer:
    stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    end = next((index for index, token in enumerate(ids) if token in stops), None)
    hit_limit = end is None and len(ids) >= config.max_new_tokens
    body, text = ids[:end], parser.text(ids[:end])
    ids = said = ids if end is None else ids[: end + 1]
    strings = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or []
    if cuts := [text.index(string) for string in strings if string in text]:
        while body and body[-1] == config.pad_token_id:
            body.pop()
        ids, text, hit_limit = body, text[: min(cuts)], False
        said, end = parser.tokenizer.encode(text, add_special_tokens=False), None
    example = question.encoded.example
    turn = parser.turn(said, question.prompt.ids, example.template_kwargs, end)
    scored = scored_text(turn)
    scored = text if scored.strip() == text.strip() else scored
    return Answer(ids, scored, [turn] if example.is_chat else text, hit_limit, reasoning_of(turn) or None)


def _batches(questions: list[Question], size: int) -> list[list[int]]:
    """Longest first, so that running out of memory shows at once. Rows with media are batched apart."""
    order = sorted(range(len(questions)), key=lambda row: (-questions[row].pixels, -len(questions[row].prompt.ids)))
    has_media = [bool(question.encoded.example.media) for question in questions]
    groups = [[index for index in order if has_media[index] == kind] for kind in (True, False)]
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


@dataclass
class Decoder:
    """`model` must be ready to generate with `config`."""

    model: PreTrainedModel
    renderer: Renderer
    config: GenerationConfig
    inference: Inference
    loop: Loop
    batch_size: int

    def _generate(self, questions: list[Question], parser: ResponseParser) -> list[Answer]:
        inputs, config = send_to_device(_inputs(self.renderer, questions), self.loop.device), self.config
        extra = {"tokenizer": self.renderer.tokenizer} if config.stop_strings else {}
        with self.inference.generating(self.model, config):
            output = self.model.generate(**inputs, generation_config=config, synced_gpus=self.loop.in_step, **extra)
        rows = output[:, inputs["input_ids"].size(1) :].tolist()
        return [_answer(ids, config, question, parser) for question, ids in zip(questions, rows, strict=True)]

    def answers(self, questions: list[Question], count: int = 1, key: object = None) -> list[Answer]:
        """Return `count` answers to each question in turn, on every process."""
        parser = ResponseParser(self.renderer)

        def work(batch: list[int]) -> list[list[dict[str, Any]]]:
            answers = self._generate([questions[index] for index in batch for _ in range(count)], parser)
            return [list(map(asdict, answers[start : start + count])) for start in range(0, len(answers), count)]

        batches = _batches(questions, max(self.batch_size // count, 1))
        groups = self.loop.run("Generating", batches, work, key, part=questions[0].origin.index)
        return [Answer(**fields) for group in groups for fields in group]
