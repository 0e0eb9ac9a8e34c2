"""Faults that show in a row's text: what it says, against what the model gets."""

from collections.abc import Iterator
from itertools import compress

from ...common.findings import Fault
from ...data.dataset import Row
from ...data.example import Content, Example
from ...data.layouts.turns import ROLES, Message, has_calls, is_masked, last_turn_of, mark_of, split_reasoning, text_of
from ...data.task import Task
from ...tokens.encoder import Encoder
from ...tokens.render import Encoded
from .column_rules import mistaken_rows, unread_columns
from .conservation import TokenText, markers_in, pieces_of_turn, tool_names, turn_markers
from .media_rules import media_faults


_REMEDIES = {
    "text": "Use the roles that the chat template knows (usually system, user, assistant and tool) and the form of "
    "`content` that it reads (a string, or a list of parts), or another template.",
    "reasoning": "Put it where the chat template reads it (`reasoning_content`, `thinking`, or a `<think>` block in "
    "`content`), or use a template for reasoning.",
    "tool call": "Use a chat template that supports tools, or write the call into `content`.",
}


class TextRules:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.task, self.tokenizer = encoder, encoder.task, encoder.renderer.tokenizer
        self.markers = turn_markers(encoder.renderer)
        self.eos = self.tokenizer.eos_token or ""
        special = (self.tokenizer.eos_token_id, self.tokenizer.bos_token_id, self.tokenizer.pad_token_id)
        self.unknown_id = None if self.tokenizer.unk_token_id in special else self.tokenizer.unk_token_id

    def _turns(self, turns: list[Message], whole: TokenText, trained: TokenText) -> Iterator[Fault]:
        for index, turn in enumerate(turns):
            is_answer = index == len(turns) - 1 and turn["role"] == "assistant" and not is_masked(turn)
            if turn["role"] not in ROLES and mark_of(turn) is None and not whole.missing(text_of(turn)):
                cause = f"message {index} has the role {turn['role'][:40]!r}. If it is an answer, call it 'assistant'."
                yield Fault("unknown_role", cause, text_of(turn))
            for piece in pieces_of_turn(turn):
                # A short answer may well stand in the prompt too
                line = (trained if is_answer and len(piece.text) < 40 else whole).missing(piece.text)
                if line is None:
                    continue
                if piece.kind == "reasoning" and index < len(turns) - 1:
                    cause = f"message {index} loses it. SFT trains it with `train_each_turn`, and so with no packing or collator."
                    yield Fault("reasoning_dropped", cause, line)
                else:
                    cause = f"{piece.kind} of message {index}, whose role is {turn['role']!r}, is left out."
                    yield Fault("content_lost", f"the {cause} {_REMEDIES[piece.kind]}", line)

    def _conserved(self, example: Example, answer: Content, whole: TokenText, trained: TokenText) -> Iterator[Fault]:
        if example.is_chat:
            yield from self._turns(example.prompt + answer, whole, trained)
            yield from markers_in(example.prompt + answer, self.markers, self.encoder.renderer)
            if self.task is Task.SFT and last_turn_of(example.prompt + answer, "assistant") < 0:
                yield Fault("no_answer", "there is none. Add the answer, or train on prompts with GRPO or PPO.")
            names = tool_names(example.template_kwargs.get("tools"))
            for name in tool_names([call for turn in answer for call in turn.get("tool_calls") or ()]):
                if names and name not in names:
                    yield Fault("unknown_tool", f"it calls `{name}`, but its `tools` are {names[:10]}.", name)
            for name in names:
                if whole.missing(name):
                    cause = "its `tools` are left out. Use a chat template that supports tools, or remove the column."
                    yield Fault("content_lost", cause, name)
        if self.unknown_id is not None and self.unknown_id in whole.ids:
            if self.tokenizer.unk_token not in str((example.prompt, answer)):
                cause = "the tokenizer has no token for some of its text. Replace that text, or use another model."
                yield Fault("content_lost", cause, self.tokenizer.unk_token)

    def lost(self, encoded: Encoded) -> Iterator[Fault]:
        """What a row says and its tokens do not. It may be a prompt alone."""
        example = encoded.example
        for answer, tokens in zip(example.answers or [example.prompt[:0]], encoded.sequences, strict=True):
            text = TokenText(tokens.ids, self.tokenizer, tokens.text)
            yield from (item for item in self._conserved(example, answer, text, text) if item.code == "content_lost")

    def _is_blank(self, text: str) -> bool:
        return not split_reasoning(text)[1].removesuffix(self.eos).strip()

    def _emptiness(self, example: Example, answer: Content) -> Iterator[Fault]:
        if not example.is_chat:
            is_empty = self._is_blank(answer) and (example.prompt or self.task is not Task.SFT)
        else:
            for index, turn in enumerate(example.prompt + answer):
                if turn.get("content") is None and not has_calls(turn):
                    cause = f"message {index} has no `content`, which templates write as nothing or as 'None'."
                    yield Fault("content_lost", f"{cause} Fill it in.", str(turn))
                    return
            spoken = [turn for turn in answer if turn["role"] == "assistant" and not has_calls(turn)]
            is_empty = any(self._is_blank(text_of(turn)) and not is_masked(turn) for turn in spoken)
        if is_empty:
            yield Fault("empty_completion", "an answer has no text. Fill it in, or remove the row.")

    def _context(self, encoded: Encoded) -> Iterator[Fault]:
        """Of a row that is one sequence for each answer."""
        example, renderer = encoded.example, self.encoder.renderer
        if self.task is Task.SFT and example.is_chat:
            turns = example.prompt + example.answers[0]
            # The encoder splits a row that needs it, unless that is off or a mark is in the way
            is_settled = self.encoder.each_turn is not False and all(mark_of(turn) is None for turn in turns)
            if not is_settled and (index := self.encoder.turns.first_differing(encoded)) is not None:
                cause = f"message {index} is not as the chat template prompts for it. `train_each_turn` mends that."
                yield Fault("context_differs", cause, text_of(turns[index]))
        elif encoded.lost_prompt:
            lost = repr(self.tokenizer.decode(encoded.lost_prompt))
            remedy = "Use a chat template that writes both alike, or end the prompt on a token boundary."
            yield Fault(
                "context_differs", f"its prompt ends in {lost} at inference, but not before its answer. {remedy}"
            )
        is_kto_chat = self.task is Task.KTO and example.is_chat
        if is_kto_chat and any(turn["role"] != "assistant" for turn in example.answers[0]):
            yield Fault("others_trained", "KTO scores all of an answer. Move all but its last turn to the prompt.")
        yield from media_faults(encoded, renderer)

    def _pair(self, encoded: Encoded, kept: slice) -> Iterator[Fault]:
        example, (chosen, rejected) = encoded.example, encoded.sequences
        if chosen.ids[kept] == rejected.ids[kept]:
            yield Fault(
                "identical_answers", "remove the row or, if they differ later, raise `max_length`.", chosen.text[-80:]
            )
        prompt = (
            "".join(map(text_of, example.prompt or example.answers[0][:-1])) if example.is_chat else example.prompt
        )
        if example.answers and (example.is_chat or self.task is Task.DPO) and not prompt.strip() and not example.media:
            yield Fault("empty_prompt", "there is none. Add a `prompt`, or name its column in `dataset_columns`.")

    def __call__(self, row: Row, parts: list[Encoded], kept: slice) -> Iterator[Fault]:
        """`kept` is what `max_length` leaves of a sequence. A row of tokens has no example to compare them with."""
        example, sequences = parts[-1].example, parts[-1].sequences
        if self.task.answers == 2:
            yield from self._pair(parts[0], kept)
        if not example.answers:
            return
        texts = [TokenText(tokens.ids, self.tokenizer, tokens.text) for tokens in sequences]
        if len(parts) > 1:
            texts[0].known = "".join(part.sequences[0].text for part in parts)
        else:
            yield from self._context(parts[0])
        for answer, tokens, whole in zip(example.answers, sequences, texts, strict=True):
            targets = list(compress(tokens.ids, tokens.trained))
            yield from self._emptiness(example, answer)
            yield from self._conserved(
                example, answer, whole, TokenText(targets, self.tokenizer) if targets else whole
            )
        yield from unread_columns({name: row[name] for name in row if name != self.encoder.text_field}, texts)
        yield from mistaken_rows(row, example, self.task)
