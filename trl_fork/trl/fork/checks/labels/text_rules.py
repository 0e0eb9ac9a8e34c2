"""Faults that show in a row's text: what it says, against what the model gets."""

from collections.abc import Iterator

import numpy as np

from ...data.example import Content, Example
from ...data.layouts.turns import Message, has_calls, is_masked, last_turn_of, text_of
from ...data.media.rows import Row
from ...data.task import Task
from .codes import Fault
from .collation import Sequence
from .column_rules import mistaken_rows, unread_columns
from .conservation import TokenText, pieces_of_turn, split_reasoning, tool_names
from .markers import markers_in, turn_markers
from .subject import Subject


_REMEDIES = {
    "text": "Use the roles that the chat template knows (usually system, user, assistant and tool) and the form of "
    "`content` that it reads (a string, or a list of parts), or another template.",
    "reasoning": "Put it where the chat template reads it (`reasoning_content`, `thinking`, or a `<think>` block in "
    "`content`), or use a template for reasoning.",
    "tool call": "Use a chat template that supports tools, or write the call into `content`.",
}


class TextRules:
    def __init__(self, subject: Subject, is_own: bool) -> None:
        """`is_own` says whether the rows' tokens are made from their text, rather than given beside it."""
        self.subject, self.tokenizer, self.is_own = subject, subject.tokenizer, is_own
        self.markers = turn_markers(subject.renderer)
        self.eos = self.tokenizer.eos_token or ""
        self.text_field = subject.args.dataset_text_field if subject.task is Task.SFT else "text"
        special = (self.tokenizer.eos_token_id, self.tokenizer.bos_token_id, self.tokenizer.pad_token_id)
        self.unknown_id = None if self.tokenizer.unk_token_id in special else self.tokenizer.unk_token_id

    def example(self, row: Row) -> Example | None:
        try:
            return Example.from_row(row, self.subject.renderer.processing_class, self.subject.task, self.text_field)
        except (ValueError, TypeError, AttributeError):  # it has only tokens, or a layout of the user's own
            return None

    def _turns(self, turns: list[Message], whole: TokenText, trained: TokenText) -> Iterator[Fault]:
        for index, turn in enumerate(turns):
            is_answer = index == len(turns) - 1 and turn["role"] == "assistant" and not is_masked(turn)
            for piece in pieces_of_turn(turn):
                # A short answer may well stand in the prompt too
                line = (trained if is_answer and len(piece.text) < 40 else whole).missing(piece.text)
                if line is None:
                    continue
                if piece.kind == "reasoning" and index < len(turns) - 1:
                    cause = f"message {index} loses it. To train on it in SFT, set `train_each_turn=True`."
                    yield Fault("reasoning_dropped", cause, text=line)
                else:
                    cause = f"{piece.kind} of message {index}, whose role is {turn['role']!r}, is left out."
                    yield Fault("content_lost", f"the {cause} {_REMEDIES[piece.kind]}", text=line)

    def _conserved(self, example: Example, answer: Content, whole: TokenText, trained: TokenText) -> Iterator[Fault]:
        if example.is_chat:
            yield from self._turns(example.prompt + answer, whole, trained)
            yield from markers_in(example.prompt + answer, self.markers, self.subject.renderer)
            if self.subject.task is Task.SFT and last_turn_of(example.prompt + answer, "assistant") < 0:
                yield Fault("no_answer", "there is none. Add the answer, or train on prompts with GRPO or PPO.", 0)
            for name in tool_names(example.template_kwargs.get("tools")):
                if whole.missing(name):
                    cause = "its `tools` are left out. Use a chat template that supports tools, or remove the column."
                    yield Fault("content_lost", cause, text=name)
        elif not example.media and (line := whole.missing(example.prompt) or whole.missing(answer)):
            yield Fault("content_lost", "some of its text is not among its tokens. Check the collator.", text=line)
        if self.unknown_id is not None and self.unknown_id in whole.ids:
            if self.tokenizer.unk_token not in str((example.prompt, answer)):
                cause = "the tokenizer has no token for some of its text. Replace that text, or use another model."
                yield Fault("content_lost", cause, list(whole.ids).index(self.unknown_id))

    def _formatting(self, row: Row, whole: TokenText) -> Iterator[Fault]:
        is_applied = self.is_own and "input_ids" in row and "text" in row
        if is_applied and whole.missing(row["text"].removesuffix(self.eos)) is None:
            return
        yield Fault(
            "content_lost",
            "`formatting_func` is ignored. It only applies to rows without `prompt`, `messages`, `input_ids` or images, "
            "with the default `dataset_text_field`. Apply it with `dataset.map`, and remove the other columns.",
        )

    def _is_blank(self, text: str) -> bool:
        return not split_reasoning(text)[1].removesuffix(self.eos).strip()

    def _emptiness(self, example: Example, answer: Content) -> Iterator[Fault]:
        if not example.is_chat:
            is_empty = self._is_blank(answer) and (example.prompt or self.subject.task is not Task.SFT)
        else:
            for index, turn in enumerate(example.prompt + answer):
                if turn.get("content") is None and not has_calls(turn):
                    cause = f"message {index} has no `content`, which templates write as nothing or as 'None'."
                    yield Fault("content_lost", f"{cause} Fill it in.", text=str(turn))
                    return
            spoken = [turn for turn in answer if turn["role"] == "assistant" and not has_calls(turn)]
            is_empty = any(self._is_blank(text_of(turn)) and not is_masked(turn) for turn in spoken)
        if is_empty:
            yield Fault("empty_completion", "an answer has no text. Fill it in, or remove the row.")

    def __call__(self, row: Row, ids: list[np.ndarray], sequences: list[Sequence]) -> Iterator[Fault]:
        """`ids` are the tokens of each answer's sequence before truncation, and `sequences` any that were collated."""
        example = self.example(row)
        if self.subject.trains_each_turn and example is not None:  # what follows the last answer is in no sequence
            turns = example.prompt + example.answers[0]
            example = example.at_turn(
                last_turn_of([turn if not is_masked(turn) else {"role": ""} for turn in turns], "assistant")
            )
            ids, sequences = [np.concatenate(ids)], []
        texts = [TokenText(item, self.tokenizer) for item in ids]
        if self.subject.formatting_func is not None:
            yield from self._formatting(row, texts[0])
        if example is None:
            return
        for number, answer in enumerate(example.answers):
            yield from self._emptiness(example, answer)
            whole = trained = texts[number]
            if sequences and len(sequences[number].ids) == len(ids[number]) and self.subject.is_builtin:
                labels = sequences[number].labels
                targets = labels[labels != -100]
                trained = TokenText(targets, self.tokenizer) if len(targets) else whole
            if self.is_own:
                yield from self._conserved(example, answer, whole, trained)
        if self.is_own:
            others = {name: value for name, value in row.items() if name != self.text_field}
            yield from unread_columns(others, texts, self.subject.formatting_func is None)
            yield from mistaken_rows(row, example, self.subject.task)
        if example.media and sequences and self.subject.media_ids:
            if not (sequences[0].has_pixels and np.isin(ids[0], self.subject.media_ids).any()):
                yield Fault("content_lost", "its image or video is not in the batch. Check the collator.", 0)
        has_prompt = (
            any(text_of(turn).strip() for turn in example.prompt) if example.is_chat else example.prompt.strip()
        )
        if len(example.answers) == 2 and not has_prompt and not example.media:
            yield Fault("empty_prompt", "there is none. Add a `prompt`, or name its column in `dataset_columns`.", 0)
