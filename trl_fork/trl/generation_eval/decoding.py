"""Generate one answer for each example, in batches of similar length, on however many processes there are."""

from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import GenerationConfig

from ..media import naming_row, processor_kwargs
from ..trainer.isolation import generating, stop_token_ids
from ..trainer.utils import pad
from .examples import Example


DEFAULT_MAX_NEW_TOKENS = 256


class Answer(NamedTuple):
    """`ids` end with the stop token, if there was one. `text` never has it."""

    ids: list[int]
    text: str
    hit_limit: bool


def generation_config(trainer: Any) -> GenerationConfig:
    """Greedy decoding with the model's stop tokens, changed only by the user's `generation_kwargs`."""
    kwargs, tokenizer = dict(trainer.args.generation_kwargs or {}), trainer._tokenizer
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


def _inputs(trainer: Any, batch: dict[int, Example]) -> dict[str, Any]:
    examples = list(batch.values())
    if examples[0].media:
        decoded = []
        for index, example in batch.items():
            assert example.media is not None
            with naming_row(index):
                decoded.append(example.media.decode(trainer.processing_class))
        kwargs = {"padding": True, "padding_side": "left", "add_special_tokens": False, "return_tensors": "pt"}
        texts = [example.prompt for example in examples]
        return dict(trainer.processing_class(text=texts, **kwargs, **processor_kwargs(decoded)))
    ids = [torch.tensor(example.prompt_ids) for example in examples]
    mask = pad([torch.ones_like(row) for row in ids], padding_side="left")
    # A repetition penalty sees the padding, so each row is padded with a token that it has anyway
    first_tokens = torch.stack([row[:1] for row in ids])
    return {"input_ids": torch.where(mask.bool(), pad(ids, padding_side="left"), first_tokens), "attention_mask": mask}


def _answer(ids: list[int], config: GenerationConfig, tokenizer: Any) -> Answer:
    stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    end = next((index for index, token in enumerate(ids) if token in stops), None)
    body = ids[:end]
    text = tokenizer.decode(body, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    strings = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or []
    if cuts := [text.index(string) for string in strings if string in text]:
        while body and body[-1] == config.pad_token_id:
            body.pop()
        return Answer(body, text[: min(cuts)], False)
    return Answer(ids if end is None else ids[: end + 1], text, end is None and len(ids) >= config.max_new_tokens)


def _batches(examples: list[Example], size: int) -> list[list[int]]:
    """Longest first, so that running out of memory shows at once. Rows with media are batched apart."""
    order = sorted(range(len(examples)), key=lambda index: (-examples[index].pixels, -len(examples[index].prompt_ids)))
    groups = [[index for index in order if bool(examples[index].media) == kind] for kind in (True, False)]
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def generate_answers(trainer: Any, examples: list[Example]) -> list[Answer]:
    """Return the answers in the order of `examples`, on every process."""
    accelerator, config = trainer.accelerator, generation_config(trainer)
    model = accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    batches = _batches(examples, trainer.args.per_device_eval_batch_size)
    world = accelerator.num_processes // trainer._tp_size
    mine = batches[accelerator.process_index // trainer._tp_size :: world]
    # Sharded weights are gathered in every forward pass, so all processes must make the same number of them
    in_step = world > 1 and (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
    fillers = [batches[-1][:1]] * (-(len(batches) // -world) - len(mine)) if in_step else []
    extra = {"tokenizer": trainer._tokenizer} if config.stop_strings else {}

    answers = []
    hide = trainer.args.disable_tqdm or not accelerator.is_main_process
    with generating(trainer, model, config):
        for number, batch in enumerate(tqdm(mine + fillers, "Generating", leave=False, disable=hide, unit=" batches")):
            inputs = trainer._prepare_inputs(_inputs(trainer, {index: examples[index] for index in batch}))
            with accelerator.autocast():
                output = model.generate(**inputs, generation_config=config, synced_gpus=in_step, **extra)
            rows = output[:, inputs["input_ids"].size(1) :].tolist()
            if number < len(mine):
                answers += [
                    (index, _answer(ids, config, trainer._tokenizer)) for index, ids in zip(batch, rows, strict=True)
                ]
    by_index = dict(gather_object(answers))
    return [by_index[index] for index in range(len(examples))]
