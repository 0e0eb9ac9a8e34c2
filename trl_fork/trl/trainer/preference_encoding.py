"""Tokenize and collate preference rows that may have images or videos. Pixels are decoded only to make a batch."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import ProcessorMixin

from ..data_utils import (
    _tokenize,
    apply_chat_template,
    common_prefix_length,
    extract_prompt,
    prepare_multimodal_messages,
)
from ..media import MEDIA_COLUMNS, ROW_INDEX, MediaRow, has_media, naming_row, processor_kwargs, split_media
from .preference_batch import is_pretokenized


_ANSWERS = ("chosen", "rejected")
_REF_LOGPS = ("ref_chosen_logps", "ref_rejected_logps")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_UNSUPPORTED = tuple(f"{answer}_{column}" for answer in _ANSWERS for column in MEDIA_COLUMNS)
# Every column that `collate_pairs` reads
COLUMNS = (
    *("prompt", *_ANSWERS, *MEDIA_COLUMNS, "tools", "chat_template_kwargs", ROW_INDEX),
    *("prompt_ids", "chosen_ids", "rejected_ids", *_REF_LOGPS, *_UNSUPPORTED),
)


@dataclass
class Pair:
    """
    A tokenized row.

    Args:
        prompt_ids, chosen_ids, rejected_ids (`list[int]`):
            The tokens. Each image or video is still one placeholder in `prompt_ids`.
        prompt (`MediaRow`):
            The rendered prompt and its media, from which the processor makes the real prompt tokens.
        merged (`int`):
            How many of the rendered prompt's last tokens merge with the answers, and so are not in `prompt_ids`.
    """

    prompt_ids: list[int]
    chosen_ids: list[int]
    rejected_ids: list[int]
    prompt: MediaRow = field(default_factory=lambda: MediaRow("", [], []))
    merged: int = 0


def refuse_answer_media(row: Mapping[str, Any]) -> None:
    for column in _UNSUPPORTED:
        if has_media({"images": row.get(column)}):
            raise ValueError(
                f"it has `{column}`, but both answers are scored on the prompt's media, so it would be ignored. Remove "
                "the column, or pass a `data_collator` that uses it, with `skip_prepare_dataset`."
            )


def has_mixed_formats(row: Mapping[str, Any]) -> bool:
    return len({isinstance(row[key], str) for key in ("prompt", *_ANSWERS) if row.get(key) is not None}) > 1


def explicit_pair(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row's `prompt`, `chosen` and `rejected`: all three strings, or all three conversations."""
    for key in _ANSWERS:
        if row.get(key) is None or row[key] == []:
            raise ValueError(f"it has no `{key}`. Give each row a `chosen` and a `rejected` answer.")
    prompt, answers = row.get("prompt"), {key: row[key] for key in _ANSWERS}
    # Some datasets repeat the prompt as a string, next to two whole conversations
    is_whole = all(isinstance(answer, list) and answer[0]["role"] != "assistant" for answer in answers.values())
    if prompt is None or (isinstance(prompt, str) and is_whole):
        return extract_prompt(answers)
    if not has_mixed_formats(row):
        return {"prompt": prompt, **answers}
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {
        key: [{"role": role, "content": row[key]}] if isinstance(row[key], str) else row[key]
        for key, role in roles.items()
    }


def _split(tokenize: Callable[[Any], list[int]], prompt_ids: list[int], texts: dict[str, Any]) -> Pair:
    """Tokenize each answer with the prompt, and start the answers where they part from the prompt alone."""
    chosen, rejected = (tokenize(texts["prompt"] + texts[key]) for key in _ANSWERS)
    length = min(common_prefix_length(prompt_ids, ids) for ids in (chosen, rejected))
    return Pair(prompt_ids[:length], chosen[length:], rejected[length:], merged=len(prompt_ids) - length)


def _encode_plain(texts: dict[str, Any], media: MediaRow, processor: ProcessorMixin) -> Pair:
    tokenizer = processor.tokenizer
    texts = {key: texts[key].removesuffix(tokenizer.eos_token) + tokenizer.eos_token for key in _ANSWERS}
    # The processor is called without special tokens, because a chat template writes its own
    adds_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    if media and adds_bos and not media.content.startswith(tokenizer.bos_token):
        media.content = tokenizer.bos_token + media.content

    def tokenize(text: str) -> list[int]:
        return (tokenizer(text, add_special_tokens=False) if media else _tokenize(processor, text))["input_ids"]

    return _split(tokenize, tokenize(media.content), {"prompt": media.content, **texts})


def _encode_chat(texts: dict[str, Any], media: MediaRow, row: Mapping[str, Any], processor: ProcessorMixin) -> Pair:
    tools = row.get("tools")
    kwargs = {"tools": (json.loads(tools) if isinstance(tools, str) else tools) or None}
    kwargs |= {key: value for key, value in (row.get("chat_template_kwargs") or {}).items() if value is not None}
    if not media:  # as in a dataset of text alone
        prompt_ids = _tokenize(processor, texts["prompt"], add_generation_prompt=True, **kwargs)["input_ids"]
        return _split(lambda messages: _tokenize(processor, messages, **kwargs)["input_ids"], prompt_ids, texts)
    chats = {"prompt": media.content} | {key: prepare_multimodal_messages(texts[key]) for key in _ANSWERS}
    rendered = apply_chat_template(chats, processor, **kwargs)
    media.content = rendered["prompt"]
    ids = processor.tokenizer([rendered[key] for key in chats], add_special_tokens=False)["input_ids"]
    return Pair(*ids)


def encode_pair(row: Mapping[str, Any], processor: ProcessorMixin) -> Pair:
    """Tokenize a row without opening its media or modifying it."""
    refuse_answer_media(row)
    if is_pretokenized(row) and not has_media(row):
        return Pair(list(row["prompt_ids"]), list(row["chosen_ids"]), list(row["rejected_ids"]))
    texts = explicit_pair(row)
    if has_media({key: texts[key] for key in _ANSWERS}):
        raise ValueError("it has an image or a video in an answer. Move it to the prompt, which both answers share.")
    if texts["prompt"] == []:
        raise ValueError("its `chosen` and `rejected` start differently, so they share no prompt. Add a `prompt`.")
    media = split_media({**row, **texts}, "prompt", processor)
    if isinstance(media.content, str):
        pair = _encode_plain(texts, media, processor)
    else:
        pair = _encode_chat(texts, media, row, processor)
    pair.prompt = media
    return pair


def process_prompts(processor: ProcessorMixin, texts: list[str], decoded: list[Any]) -> dict[str, Any]:
    kwargs = {"padding": True, "add_special_tokens": False, "return_tensors": "pt", **processor_kwargs(decoded)}
    return dict(processor(text=texts, **kwargs))


def collate_pairs(rows: list[dict[str, Any]], processor: ProcessorMixin, pad_pairs: Any) -> dict[str, Any]:
    """
    Make a batch. Each image is preprocessed once, and the result is repeated for the rejected half.

    Args:
        rows (`list[dict]`):
            Raw or pre-tokenized rows, with or without media.
        processor ([`~transformers.ProcessorMixin`]):
            The model's processor.
        pad_pairs ([`~trainer.dpo_trainer.DataCollatorForPreference`]):
            Truncates and pads the tokens.
    """
    pairs, decoded = [], {}
    for position, row in enumerate(rows):
        with naming_row(row.get(ROW_INDEX)):
            pairs.append(encode_pair(row, processor))
            if pairs[-1].prompt:
                decoded[position] = pairs[-1].prompt.decode(processor)

    outputs: dict[str, Any] = {}
    if decoded:
        texts = [pairs[position].prompt.content for position in decoded]
        outputs = process_prompts(processor, texts, list(decoded.values()))
        masks = outputs.pop("attention_mask").bool()
        for position, ids, mask in zip(decoded, outputs.pop("input_ids"), masks, strict=True):
            pair, limit = pairs[position], pad_pairs.max_length
            pair.prompt_ids = ids[mask][: mask.sum() - pair.merged].tolist()
            with naming_row(rows[position].get(ROW_INDEX)):
                if limit is not None and (len(pair.prompt_ids) >= limit or pad_pairs.truncation_mode != "keep_start"):
                    raise ValueError(
                        f"it has {len(pair.prompt_ids):,} prompt tokens with its media, which max_length={limit} and "
                        f"truncation_mode={pad_pairs.truncation_mode!r} could cut. Raise `max_length`, and keep the start."
                    )

    batch = pad_pairs(
        [
            vars(pair) | {key: row[key] for key in _REF_LOGPS if key in row}
            for pair, row in zip(pairs, rows, strict=True)
        ]
    )
    if not decoded and not is_pretokenized(rows[0]):  # some models want token types on text too
        outputs = {key: value for key, value in processor(text=["a"]).items() if key in _TOKEN_TYPES}
    for key, value in outputs.items():
        if key in _TOKEN_TYPES:
            batch[key] = torch.zeros_like(batch["input_ids"])
            for index, position in enumerate(decoded):
                length = len(pairs[position].prompt_ids)
                batch[key][[position, position + len(rows)], :length] = value[index][masks[index]][:length].long()
        else:
            batch[key] = torch.cat([value, value]) if isinstance(value, torch.Tensor) else value * 2
    return batch
