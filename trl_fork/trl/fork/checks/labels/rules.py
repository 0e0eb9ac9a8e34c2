"""Apply the rules to a row: ahead of training, or to what a collator has made of it."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice

import numpy as np

from ...common.findings import Fault
from ...data.dataset import Data, Row, is_readable, undecoded
from ...data.example import Example
from ...data.layouts.turns import is_masked, split_reasoning, text_of
from ...tokens.encoder import Encoder
from ...tokens.fitting import Fitting
from ...tokens.render import Encoded
from .collation import Sequence, sequence_of
from .conservation import TokenText
from .text_rules import TextRules
from .token_rules import Subject, TokenRules


_EDGE = 20  # the characters by which an answer's start and its end are known


def block_length(dataset: Data) -> int | None:
    """The length of the first rows of tokens, if they all have the same. Of a stream, only the first is read."""
    if not is_readable(dataset):
        return None
    is_sized = isinstance(dataset, Sized)
    lengths = [len(row.get("input_ids", ())) for row in islice(undecoded(dataset), 8 if is_sized else 1)]
    full = lengths[:-1] if len(lengths) > 2 else lengths  # the last block may be short
    return full[0] if len(set(full)) == 1 and (len(full) > 1 or not is_sized) else None


class RowRules:
    """Unless it `trusts_collator` to change nothing, the tokens are only judged once they are collated."""

    def __init__(self, subject: Subject, encoder: Encoder, block: int | None, trusts_collator: bool) -> None:
        self.subject, self.encoder, self.trusts_collator = subject, encoder, trusts_collator
        self.text_rules = TextRules(encoder)
        self.token_rules = TokenRules(subject, encoder.renderer.tokenizer, block)

    def fingerprint(self) -> object:
        return self.subject, self.token_rules.block, self.trusts_collator, self.encoder.renderer.tokenizer.pad_token_id

    def __call__(self, row: Row, parts: list[Encoded]) -> Iterator[Fault]:
        subject, media_ids = self.subject, self.encoder.renderer.media_ids
        for tokens in (tokens for part in parts for tokens in part.sequences):
            ids, labels = np.array(tokens.ids, dtype=int), tokens.labels.copy()
            if media_ids and tokens.given_labels is None:  # the collator leaves them out
                labels[np.isin(ids, media_ids)] = -100
            sequence = sequence_of(ids, labels)
            if self.trusts_collator or sequence.problem:
                yield from self.token_rules(row, sequence)
        yield from self.text_rules(row, parts, Fitting(subject.task, subject.max_length, subject.keeps_end).kept)

    def _example(self, row: Row) -> Example | None:
        with suppress(ValueError, TypeError, AttributeError, KeyError):  # it has a layout of the user's own
            encoder = self.encoder
            return Example.from_row(row, encoder.renderer.processing_class, encoder.task, encoder.text_field)
        return None

    def collated(self, row: object, sequences: list[Sequence]) -> Iterator[Fault]:
        """A collator may cut or reword a row, so of its text only the answer is looked for."""
        row = row if isinstance(row, Mapping) else {}
        has_tokens = any(name in row for name in self.subject.task.tokens)
        example = None if has_tokens else self._example(row)
        answers = [_last_answer(answer) for answer in example.answers] if example else []
        for sequence, answer in zip(sequences, [*answers, "", ""], strict=False):
            text = TokenText(sequence.ids.clip(0), self.encoder.renderer.tokenizer)
            is_short = len(sequence.ids) < len(row.get("input_ids", ())) and self.subject.max_length is None
            is_full = len(sequence.ids) == self.subject.max_length
            is_cut = is_short or is_full or bool(answer and text.missing(answer[-_EDGE:]))
            yield from self.token_rules(row, sequence, is_cut)
            if answer and not is_full and text.missing(answer[:_EDGE]):
                yield Fault("content_lost", "its answer is not among its tokens. Check the collator.", answer)
        if example is not None and example.media and self.subject.media_ids:
            if not (sequences[0].has_pixels and np.isin(sequences[0].ids, self.subject.media_ids).any()):
                yield Fault("content_lost", "its image or video is not in the batch. Check the collator.")


def _last_answer(answer: str | list) -> str:
    if isinstance(answer, str):
        return answer.strip()
    turns = [turn for turn in answer if turn["role"] == "assistant" and not is_masked(turn)]
    return split_reasoning(text_of(turns[-1]))[1].strip() if turns else ""
