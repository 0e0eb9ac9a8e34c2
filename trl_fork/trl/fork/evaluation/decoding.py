"""Generate one answer for each question, in batches of similar length, on however many processes there are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device
from tqdm.auto import tqdm
from transformers import GenerationConfig, PreTrainedTokenizerBase, Trainer

from ..common.isolation import generating, stop_token_ids
from ..compute.passes.inference import inference_of
from ..tokens.collate import TRAINED, Batcher
from ..tokens.render import Renderer
from .questions import Question
from .responses import ResponseParser


DEFAULT_MAX_NEW_TOKENS = 256


@dataclass
class Answer:
    """`ids` end with the stop token, if there was one. `text` has neither that nor the `reasoning`."""

    ids: list[int]
    text: str
    hit_limit: bool
    reasoning: str | None = None


def generation_config(trainer: Trainer, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
    """Greedy decoding with the model's stop tokens, changed only by the user's `generation_kwargs`."""
    kwargs = dict(trainer.args.generation_kwargs or {})
    if unknown := sorted(kwargs.keys() - vars(GenerationConfig()).keys()):
        raise ValueError(f"Unknown `generation_kwargs` {unknown}. They must be options of `GenerationConfig`.")
    for key in kwargs.keys() & {"max_length", "min_length"}:
        raise ValueError(f"`{key}` in `generation_kwargs` counts a batch's padding. Use `{key[:3]}_new_tokens`.")
    if kwargs.get("num_return_sequences", 1) != 1:
        raise ValueError("`num_return_sequences` in `generation_kwargs` must be 1: each row is scored once.")
    stops = stop_token_ids(trainer.model, tokenizer)
    pad_token_id = stops[0] if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    defaults: dict[str, Any] = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, "do_sample": False, "use_cache": True}
    defaults |= {"eos_token_id": stops, "pad_token_id": pad_token_id}
    return GenerationConfig(**defaults | kwargs | {"return_dict_in_generate": False})


def replica(trainer: Trainer) -> tuple[int, int]:
    """The number of this process's copy of the model, and how many there are. Tensor-parallel ranks share one."""
    accelerator = trainer.accelerator
    size = 1 if accelerator.parallelism_config is None else accelerator.parallelism_config.tp_size
    return accelerator.process_index // size, accelerator.num_processes // size


def _inputs(renderer: Renderer, questions: list[Question], indices: list[int]) -> dict[str, Any]:
    inputs, media = Batcher(renderer, padding_side="left")([questions[index].encoded for index in indices], indices)
    del inputs[TRAINED]
    if not questions[indices[0]].encoded.example.media:
        # A repetition penalty sees the padding, so each row is padded with a token that it has anyway
        first_tokens = torch.tensor([questions[index].prompt.ids[:1] for index in indices])
        inputs["input_ids"] = torch.where(inputs["attention_mask"].bool(), inputs["input_ids"], first_tokens)
    return inputs | media


def _answer(ids: list[int], config: GenerationConfig, question: Question, parser: ResponseParser) -> Answer:
    stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    end = next((index for index, token in enumerate(ids) if token in stops), None)
    body = ids[:end]
    text = parser.tokenizer.decode(body, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    strings = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or []
    if cuts := [text.index(string) for string in strings if string in text]:
        while body and body[-1] == config.pad_token_id:
            body.pop()
        answer = Answer(body, text[: min(cuts)], False)
        parsed = parser.tokenizer.encode(answer.text, add_special_tokens=False)
    else:
        answer = Answer(
            ids if end is None else ids[: end + 1], text, end is None and len(ids) >= config.max_new_tokens
        )
        parsed = answer.ids
    tools = question.encoded.example.template_kwargs.get("tools")
    answer.text, answer.reasoning = parser(parsed, answer.text, question.prompt.ids, tools)
    return answer


def batches_of(questions: list[Question], size: int) -> list[list[int]]:
    """Longest first, so that running out of memory shows at once. Rows with media are batched apart."""
    order = sorted(range(len(questions)), key=lambda row: (-questions[row].pixels, -len(questions[row].prompt.ids)))
    has_media = [bool(question.encoded.example.media) for question in questions]
    groups = [[index for index in order if has_media[index] == kind] for kind in (True, False)]
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


@contextmanager
def answering(
    trainer: Trainer, renderer: Renderer, questions: list[Question], in_step: bool = False
) -> Iterator[Callable[[list[int]], list[Answer]]]:
    """Yield a function that answers the questions of some indices, in one batch. An index may be repeated."""
    accelerator, config = trainer.accelerator, generation_config(trainer, renderer.tokenizer)
    model = accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    extra = {"tokenizer": renderer.tokenizer} if config.stop_strings else {}
    parser = ResponseParser(renderer)

    def answer(batch: list[int]) -> list[Answer]:
        inputs = send_to_device(_inputs(renderer, questions, batch), trainer.args.device)
        with accelerator.autocast(), inference_of(trainer).generating(model, config):
            output = model.generate(**inputs, generation_config=config, synced_gpus=in_step, **extra)
        rows = output[:, inputs["input_ids"].size(1) :].tolist()
        return [_answer(ids, config, questions[index], parser) for index, ids in zip(batch, rows, strict=True)]

    with generating(trainer, model, config):
        yield answer


def generate_answers(trainer: Trainer, renderer: Renderer, questions: list[Question]) -> list[Answer]:
    """Return the answers in the order of `questions`, on every process."""
    batches = batches_of(questions, trainer.args.per_device_eval_batch_size)
    rank, world = replica(trainer)
    mine = batches[rank::world]
    # Sharded weights are gathered in every forward pass, so all processes must make the same number of them
    in_step = world > 1 and (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
    fillers = [batches[-1][:1]] * (-(len(batches) // -world) - len(mine)) if in_step else []

    answers: list[tuple[int, Answer]] = []
    hide = trainer.args.disable_tqdm or not trainer.accelerator.is_main_process
    with answering(trainer, renderer, questions, in_step) as answer:
        for batch in tqdm(mine, "Generating", leave=False, disable=hide, unit=" batches"):
            answers += zip(batch, answer(batch), strict=True)
        for batch in fillers:
            answer(batch)
    by_index = dict(gather_object(answers))
    return [by_index[index] for index in range(len(questions))]
