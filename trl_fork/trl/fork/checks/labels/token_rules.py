"""Faults that show in a row's tokens and labels."""

from collections.abc import Iterator

import numpy as np

from ...data.layouts.turns import is_masked
from ...data.media.rows import Row
from ...data.task import Task
from .codes import Fault
from .collation import Sequence
from .subject import Subject


_TAIL = 8  # how many tokens a template may put after the stop token
_STOP_REMEDIES = {
    "sft": "set `eos_token` to the token that ends a turn, and list it in `special_tokens` if the vocabulary lacks it. If the chat template has none, `assistant_only_loss=True` "
    "swaps in trl's training template, where there is one.",
    "dpo": "give the tokenizer a chat template that ends a turn with one, such as that of "
    "`trl.get_training_chat_template(tokenizer)`.",
}


def _goes_on(row: Row) -> bool:
    """Whether a conversation of the row goes on after its last trained answer."""
    conversations = [row.get("completion") or row.get("messages"), row.get("chosen"), row.get("rejected")]
    last_turns = [turns[-1] for turns in conversations if isinstance(turns, list) and turns]
    return any(isinstance(turn, dict) and (turn.get("role") != "assistant" or is_masked(turn)) for turn in last_turns)


class TokenRules:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.tokenizer = subject, subject.tokenizer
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

    def last_stop(self, sequence: Sequence) -> int | None:
        """The position of the last trained stop token."""
        positions = np.flatnonzero(np.isin(sequence.labels, self.stops))
        return int(positions[-1]) if len(positions) else None

    def __call__(self, row: Row, final: Row, sequence: Sequence, cut: bool) -> Iterator[Fault]:
        """`row` is the row before truncation, `final` what the collator got, and `cut` whether it lost its end."""
        ids, labels = sequence.ids, sequence.labels
        positions = (labels != -100).nonzero()[0]
        trained = labels[positions]
        if sequence.problem:
            yield Fault("labels_misaligned", f"{sequence.problem}. Give one label for each token.")
            return
        if not len(trained):
            yield Fault("no_trained_tokens", "every label is -100 after collation. Check the masks and the collator.")
            return
        tokens, targets = ids.tolist(), trained.tolist()
        if min(targets) < 0 or max(max(targets), max(tokens)) >= self.vocab_size:
            if faults := list(self._out_of_range(sequence)):
                yield from faults
                return
        if len(wrong := positions[trained != ids[positions]]):
            is_shifted = (labels[wrong] == np.append(ids, -1)[wrong + 1]).mean() >= 0.5
            cause = "the labels are already shifted by one" if is_shifted else "some labels differ from their tokens"
            yield Fault(
                "labels_misaligned",
                f"{cause}. The model shifts them itself: make each label its own token's id, or -100.",
                wrong[0],
            )
            return
        if (
            self.media
            and self.subject.task is not Task.REWARD
            and len(media := positions[np.isin(trained, self.media)])
        ):
            yield Fault(
                "media_tokens_trained",
                f"{len(media):,} of {len(trained):,} labels are placeholders. Use the default collator, or set "
                "those labels to -100 in yours.",
                media[0],
            )
        padding = list(self._padding(final, sequence, tokens))
        yield from padding
        if self.subject.task is Task.SFT:
            yield from self._prompt(row, final, sequence, len(trained))
        yield from self._duplicates(tokens, targets, check_eos=not padding)
        if not cut and self.subject.task is not Task.REWARD:
            yield from self._stop(row, tokens, targets)
            if len(targets) <= _TAIL and all(token in self.added or self._is_blank(token) for token in targets):
                if not {"messages", "completion", "chosen"} & row.keys():  # those are judged by their text
                    yield Fault("empty_completion", "only special tokens are trained. Fill in or remove the row.")

    def _out_of_range(self, sequence: Sequence) -> Iterator[Fault]:
        ids, labels = sequence.ids, sequence.labels
        bad_label = (labels != -100) & ((labels < 0) | (labels >= self.vocab_size))
        for position in np.flatnonzero(bad_label | ((ids >= self.vocab_size) & ~np.isin(ids, self.media)))[:1]:
            value = labels[position] if bad_label[position] else ids[position]
            remedy = "After adding tokens, call `model.resize_token_embeddings(len(tokenizer))`."
            yield Fault(
                "label_out_of_range",
                f"the id {value} is outside the model's {self.vocab_size:,} tokens. "
                + ("Only -100 marks a label as ignored." if value < 0 else remedy),
                position,
            )

    def _padding(self, final: Row, sequence: Sequence, tokens: list[int]) -> Iterator[Fault]:
        if sequence.trained_padding:
            yield Fault("padding_trained", "the collator labels its padding. Set labels to -100 where the mask is 0.")
            return
        # If the pad token also stops generation, one ends the answer and a second is a doubled EOS
        run = 3 if self.pad in self.stops or self.pad == self.bos else 1
        labels = sequence.labels
        at_end = tokens[-1] == self.pad and labels[-run:].tolist() == [self.pad] * run
        at_start = tokens[0] == self.pad and labels[1 : run + 1].tolist() == [self.pad] * run
        mask = final.get("attention_mask")
        is_marked = (
            mask is not None
            and len(mask) >= len(labels)
            and (labels[np.asarray(mask)[: len(labels)] == 0] != -100).any()
        )
        if at_end or at_start or is_marked:
            yield Fault(
                "padding_trained",
                "the tokens were padded beforehand, and the padding has labels. Tokenize without padding: the collator "
                "pads each batch.",
                0 if at_start else -1,
            )

    def _prompt(self, row: Row, final: Row, sequence: Sequence, count: int) -> Iterator[Fault]:
        labels, limit = sequence.labels, len(sequence.labels)
        window = slice(-limit, None) if self.subject.keeps_end else slice(limit)
        names = ["assistant_masks", *["completion_mask"] * (self.subject.args.completion_only_loss is not False)]
        masks = {name: np.asarray(row[name])[window] != 0 for name in names if row.get(name) is not None}
        if final.get("labels") is not None:
            masks["labels"] = np.asarray(final["labels"]) != -100
        for name, mask in masks.items():
            if len(mask) == limit and len(leaked := ((labels != -100) & ~mask).nonzero()[0]):
                remedy = {
                    "labels": "The collator overwrites the labels: use the default one.",
                    "completion_mask": "Set `completion_only_loss=True`, and remove any `labels` column.",
                    "assistant_masks": "Remove the `labels` column, or apply the mask to it.",
                }[name]
                # A collator may restore a masked EOS on purpose
                if not np.isin(labels[leaked], self.stops).all():
                    yield Fault(
                        "prompt_trained",
                        f"{len(leaked):,} tokens that `{name}` masks are trained. {remedy}",
                        leaked[0],
                    )
                    return
        if self.subject.masks_prompt and count == limit - 1 and masks.keys() <= {"labels"}:
            has_prompt = row.get("prompt") != "" and -100 not in row.get("labels", ())
            if has_prompt:
                yield Fault(
                    "prompt_trained",
                    "loss on the answer alone is asked for, but every token is trained. Use `prompt` and `completion` "
                    "columns, `assistant_only_loss=True` with `messages`, or a `completion_mask`.",
                    0,
                )

    def _duplicates(self, tokens: list[int], targets: list[int], check_eos: bool) -> Iterator[Fault]:
        if tokens[:2] == [self.bos, self.bos]:
            yield Fault(
                "duplicate_special_token",
                "the row starts with BOS twice. Remove one from the text, or from the chat template.",
                0,
            )
            return
        tail = [token for token in targets[-_TAIL:] if not self._is_blank(token)]
        if check_eos and len(tail) > 1 and tail[-1] == tail[-2] and tail[-1] in self.stops:
            yield Fault(
                "duplicate_special_token",
                "the text has an EOS, and the template or the trainer adds another. Remove it from the text, with any "
                "newline after it.",
            )

    def _stop(self, row: Row, tokens: list[int], targets: list[int]) -> Iterator[Fault]:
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
            cause += _STOP_REMEDIES[self.subject.task]
        yield Fault("eos_not_trained", cause)
