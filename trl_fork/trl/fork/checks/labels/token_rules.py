"""Faults that show in a row's tokens and labels."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from ...common.findings import Fault
from ...common.isolation import stop_token_ids
from ...data.dataset import Row
from ...data.layouts.turns import is_masked
from ...data.task import Task
from ...tokens.render import ProcessingClass, Renderer
from .collation import Sequence
from .report import folded, pieces_of


_MEDIA_ATTRIBUTES = [f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")]
_EXCERPT = 12  # tokens on each side
_TAIL = 8  # how many tokens a template may put after the stop token
_STOP_REMEDIES = {
    "sft": "set `eos_token` to the token that ends a turn, and list it in `special_tokens` if the vocabulary lacks it. "
    "If the chat template has none, `assistant_only_loss=True` swaps in trl's training template, where there is one.",
    "pairs": "give the tokenizer a chat template that ends a turn with one, such as that of "
    "`trl.get_training_chat_template(tokenizer)`.",
}


@dataclass(frozen=True)
class Subject:
    """
    Args:
        stop_ids, media_ids (`list[int]`):
            The tokens that end generation, and those that stand for media.
        completion_only_loss (`bool`, *optional*), masks_prompt (`bool`):
            SFT's option, and whether the user has asked in any way for a loss on answers alone.
    """

    task: Task
    vocab_size: int
    stop_ids: list[int]
    media_ids: list[int]
    max_length: int | None = None
    keeps_end: bool = False
    completion_only_loss: bool | None = None
    masks_prompt: bool = False

    @classmethod
    def of(cls, task: Task, model: PreTrainedModel, processor: ProcessingClass, args: TrainingArguments) -> Self:
        tokenizer = Renderer(processor).tokenizer
        stop_ids = [tokenizer.eos_token_id] if task is Task.REWARD else stop_token_ids(model, tokenizer)
        media = {getattr(owner, name, None) for owner in (model.config, processor) for name in _MEDIA_ATTRIBUTES}
        media_ids = sorted(token for token in media if isinstance(token, int))
        keeps_end = getattr(args, "truncation_mode", None) == "keep_end"
        only = args.completion_only_loss if task is Task.SFT else None
        masks_prompt = task is Task.SFT and bool(only or args.assistant_only_loss)
        size = model.config.get_text_config().vocab_size
        return cls(task, size, stop_ids, media_ids, args.max_length, keeps_end, only, masks_prompt)


def _goes_on(row: Row) -> bool:
    """Whether a conversation of the row goes on after its last trained answer."""
    conversations = [row.get("completion") or row.get("messages"), row.get("chosen"), row.get("rejected")]
    last_turns = [turns[-1] for turns in conversations if isinstance(turns, list) and turns]
    return any(isinstance(turn, dict) and (turn.get("role") != "assistant" or is_masked(turn)) for turn in last_turns)


class _Found(NamedTuple):
    code: str
    cause: str
    position: int = -1
    is_certain: bool | None = None


class TokenRules:
    """Whole rows of the length `block` are blocks of concatenated documents, which end wherever the block is full."""

    def __init__(self, subject: Subject, tokenizer: PreTrainedTokenizerBase, block: int | None = None) -> None:
        self.subject, self.tokenizer, self.block = subject, tokenizer, block
        self._quoted: set[str] = set()
        self.vocab_size, self.stops, self.media = subject.vocab_size, subject.stop_ids, subject.media_ids
        self.pad, self.bos = self.tokenizer.pad_token_id, self.tokenizer.bos_token_id
        self.added = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        self._blank: dict[int, bool] = {}

    def _is_blank(self, token: int) -> bool:
        if token not in self._blank:
            self._blank[token] = 0 <= token < len(self.tokenizer) and not self.tokenizer.decode([token]).strip()
        return self._blank[token]

    def ends_in_stop(self, tokens: list[int]) -> bool:
        for token in reversed(tokens):
            if token in self.stops:
                return True
            if token not in self.added and not self._is_blank(token):
                return False
        return False

    def __call__(self, row: Row, sequence: Sequence, is_cut: bool = False) -> Iterator[Fault]:
        """Only the first fault of each kind gets its excerpt, which takes time."""
        for code, cause, position, is_certain in self._found(row, sequence, is_cut):
            place = position % max(len(sequence.ids), 1)
            window = sequence.ids[max(place - _EXCERPT - _EXCERPT * (position < 0), 0) : place + _EXCERPT]
            excerpt = "" if code in self._quoted else folded(pieces_of(self.tokenizer, window.tolist()))
            yield Fault(code, cause, excerpt, is_certain)
            self._quoted.add(code)

    def _found(self, row: Row, sequence: Sequence, cut: bool) -> Iterator[_Found]:
        ids, labels = sequence.ids, sequence.labels
        positions = (labels != -100).nonzero()[0]
        trained = labels[positions]
        if sequence.problem:
            yield _Found("labels_misaligned", f"{sequence.problem}. Give one label for each token.")
            return
        if not len(trained):
            yield _Found(
                "no_trained_tokens", "every label is -100. Check its marks or masks, and any collator of your own."
            )
            return
        tokens, targets = ids.tolist(), trained.tolist()
        if min(targets) < 0 or max(max(targets), max(tokens)) >= self.vocab_size:
            if faults := list(self._out_of_range(sequence)):
                yield from faults
                return
        if len(wrong := positions[trained != ids[positions]]):
            is_shifted = (labels[wrong] == np.append(ids, -1)[wrong + 1]).mean() >= 0.5
            cause = "the labels are already shifted by one" if is_shifted else "some labels differ from their tokens"
            remedy = "The model shifts them itself: make each label its own token's id, or -100."
            yield _Found("labels_misaligned", f"{cause}. {remedy}", wrong[0])
            return
        media = positions[np.isin(trained, self.media)] if self.media else positions[:0]
        if len(media) and self.subject.task is not Task.REWARD:
            remedy = "Use the default collator, or set those labels to -100 in yours."
            cause = f"{len(media):,} of {len(trained):,} labels are placeholders. {remedy}"
            yield _Found("media_tokens_trained", cause, media[0])
        padding = list(self._padding(sequence, tokens))
        yield from padding
        if self.subject.task is Task.SFT:
            yield from self._prompt(row, sequence, len(trained))
        yield from self._duplicates(tokens, targets, check_eos=not padding)
        is_block = len(ids) == self.block and len(trained) == len(ids) - 1
        if not (cut or is_block or self.subject.task is Task.REWARD):
            yield from self._stop(row, tokens, targets)
            if len(targets) <= _TAIL and all(token in self.added or self._is_blank(token) for token in targets):
                if not {"messages", "completion", "chosen"} & row.keys():  # those are judged by their text
                    yield _Found("empty_completion", "only special tokens are trained. Fill in or remove the row.")

    def _out_of_range(self, sequence: Sequence) -> Iterator[_Found]:
        ids, labels = sequence.ids, sequence.labels
        bad_label = (labels != -100) & ((labels < 0) | (labels >= self.vocab_size))
        for position in np.flatnonzero(bad_label | ((ids >= self.vocab_size) & ~np.isin(ids, self.media)))[:1]:
            value = labels[position] if bad_label[position] else ids[position]
            remedy = "After adding tokens, call `model.resize_token_embeddings(len(tokenizer))`."
            remedy = "Only -100 marks a label as ignored." if value < 0 else remedy
            cause = f"the id {value} is outside the model's {self.vocab_size:,} tokens. {remedy}"
            yield _Found("label_out_of_range", cause, position)

    def _padding(self, sequence: Sequence, tokens: list[int]) -> Iterator[_Found]:
        if sequence.trained_padding:
            yield _Found("padding_trained", "the collator labels its padding. Set labels to -100 where the mask is 0.")
            return
        # If the pad token also stops generation, one ends the answer and a second is a doubled EOS
        run = 3 if self.pad in self.stops or self.pad == self.bos else 1
        labels = sequence.labels
        at_end = tokens[-1] == self.pad and labels[-run:].tolist() == [self.pad] * run
        at_start = tokens[0] == self.pad and labels[1 : run + 1].tolist() == [self.pad] * run
        if at_end or at_start:
            remedy = "Tokenize without padding: the collator pads each batch."
            cause = f"the tokens were padded beforehand, and the padding has labels. {remedy}"
            yield _Found("padding_trained", cause, 0 if at_start else -1)

    def _prompt(self, row: Row, sequence: Sequence, count: int) -> Iterator[_Found]:
        labels, limit = sequence.labels, len(sequence.labels)
        window = slice(-limit, None) if self.subject.keeps_end else slice(limit)
        names = ["assistant_masks", *["completion_mask"] * (self.subject.completion_only_loss is not False)]
        masks = {name: np.asarray(row[name])[window] != 0 for name in names if row.get(name) is not None}
        if isinstance(row.get("labels"), Sized):
            masks["labels"] = np.asarray(row["labels"]) != -100
        for name, mask in masks.items():
            if len(mask) == limit and len(leaked := ((labels != -100) & ~mask).nonzero()[0]):
                remedy = {
                    "labels": "The collator overwrites the labels: use the default one, or set `assistant_only_loss=False`.",
                    "completion_mask": "Set `completion_only_loss=True`, and remove any `labels` column.",
                    "assistant_masks": "Remove the `labels` column, or apply the mask to it.",
                }[name]
                # A collator may restore a masked EOS on purpose
                if not np.isin(labels[leaked], self.stops).all():
                    cause = f"{len(leaked):,} tokens that `{name}` masks are trained. {remedy}"
                    yield _Found("prompt_trained", cause, leaked[0])
                    return
        if self.subject.masks_prompt and count == limit - 1 and masks.keys() <= {"labels"}:
            is_meant = not all(row.get(name, True) for name in ("prompt", "messages"))  # as plain text in a mixture
            if not is_meant and -100 not in row.get("labels", ()):
                yield _Found(
                    "prompt_trained",
                    "loss on the answer alone is asked for, but every token is trained. Use `prompt` and `completion` "
                    "columns, `assistant_only_loss=True` with `messages`, or a `completion_mask`.",
                    0,
                )

    def _duplicates(self, tokens: list[int], targets: list[int], check_eos: bool) -> Iterator[_Found]:
        if tokens[:2] == [self.bos, self.bos]:
            cause = "the row starts with BOS twice. Remove one from the text, or from the chat template."
            yield _Found("duplicate_special_token", cause, 0)
            return
        tail = [token for token in targets[-_TAIL:] if not self._is_blank(token)]
        if check_eos and len(tail) > 1 and tail[-1] == tail[-2] and tail[-1] in self.stops:
            yield _Found(
                "duplicate_special_token",
                "the text has an EOS, and the template or the trainer adds another. Remove it from the text, with any "
                "newline after it.",
            )

    def _stop(self, row: Row, tokens: list[int], targets: list[int]) -> Iterator[_Found]:
        if self.ends_in_stop(targets):
            return
        if _goes_on(row) and any(stop in targets for stop in self.stops):
            return
        if self.ends_in_stop(tokens):
            cause = "the stop token is there, but its label is -100. "
            if self.pad in self.stops:
                cause += "It is also the pad token, which some collators mask: use the default collator, or another pad token."
            else:
                cause += "Include it in the mask, or in the chat template's `{% generation %}` block."
        else:
            names = ", ".join(repr(self.tokenizer.decode([stop])) for stop in self.stops)
            cause = f"the tokens do not end in one that generation stops on ({names}). Append one, or "
            cause += _STOP_REMEDIES.get(self.subject.task, _STOP_REMEDIES["pairs"])
        # A piece of running text, or a pair of partial answers, may well have none
        is_answer = len(targets) < len(tokens) - 1 or bool(row.get("messages") or row.get("completion"))
        is_certain = self.ends_in_stop(tokens) or (is_answer and self.subject.task is Task.SFT)
        yield _Found("eos_not_trained", cause, is_certain=is_certain)
