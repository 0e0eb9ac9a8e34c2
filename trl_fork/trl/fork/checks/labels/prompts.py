"""The check of GRPO's and RLOO's rows, which have a prompt and no labels."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
from datasets import Dataset
from transformers import TrainingArguments

from ...data.example import Example
from ...data.layouts.storage import Data
from ...data.layouts.turns import text_of
from ...data.media.rows import Row
from ...data.media.scanning import naming_row, undecoded
from ...data.task import Task
from ...tokens.render import Renderer
from .codes import CODES, Fault
from .markers import markers_in, special_tokens, turn_markers
from .rendering import Sample, pieces_of
from .report import Finding, LabelReport


class PromptScan:
    def __init__(self, renderer: Renderer, args: TrainingArguments, template_kwargs: dict[str, object]) -> None:
        self.renderer, self.args, self.template_kwargs = renderer, args, template_kwargs
        self.markers = turn_markers(renderer)
        is_parsed = getattr(renderer.tokenizer, "response_template", None) is not None
        ends = (
            *self.markers,
            renderer.tokenizer.bos_token,
            renderer.tokenizer.eos_token,
            renderer.tokenizer.pad_token,
        )
        self.stripped = [] if is_parsed else [token for token in special_tokens(renderer) if token not in ends]

    def _faults(self, row: Row, example: Example, prompt: str) -> Iterator[Fault]:
        if example.is_chat:
            yield from markers_in(example.prompt, self.markers, self.renderer)
            if example.prompt[-1]["role"] == "assistant" and not example.template_kwargs.get("continue_final_message"):
                cause = "the last turn is the assistant's. Move it to a column of its own, for the reward functions."
                yield Fault("prompt_has_answer", cause, text=text_of(example.prompt[-1]))
        said = [text_of(turn) for turn in example.prompt] if example.is_chat else []
        said += [value for value in row.values() if isinstance(value, str)]
        for token in self.stripped:
            if any(token in text for text in said) or (token == "</think>" and "<think>" in prompt):
                cause = f"{token} is expected, but a reward function will not see it. Decode `completion_ids` in it."
                yield Fault("special_tokens_stripped", cause, text=token)
                return

    def run(self, dataset: Data, name: str, max_rows: int) -> LabelReport:
        rows = undecoded(dataset)
        if isinstance(dataset, Dataset):
            numbers = np.unique(np.linspace(0, len(dataset) - 1, min(max_rows, len(dataset))).astype(int)).tolist()
            rows = rows.select(numbers)
        else:
            numbers = list(range(max_rows))
        findings: dict[str, Finding] = {}
        lengths, sample = [], None
        for number, row in zip(numbers, islice(rows, max_rows), strict=False):
            with naming_row(number, name):
                example = Example.from_row(row, self.renderer.processing_class, Task.GRPO)
                own = {key: value for key, value in example.template_kwargs.items() if value is not None}
                example = replace(example, template_kwargs=self.template_kwargs | own)
                (tokens,) = self.renderer.prompt(example).sequences
            lengths.append(len(tokens.ids))
            sample = sample or Sample(
                tokens.ids, [-100] * len(tokens.ids), pieces_of(self.renderer.tokenizer, tokens.ids)
            )
            for fault in self._faults(row, example, tokens.text):
                findings.setdefault(fault.code, Finding.of(fault, number, name, self.args)).rows.append(number)
        is_partial = len(lengths) == max_rows and not (isinstance(dataset, Dataset) and len(dataset) == max_rows)
        notes = ["The rows are prompts: what is trained is what the model generates after them."]
        if is_partial:
            notes.append(f"Partial scan: {max_rows:,} rows were read. Set `check_labels_max_rows` to read more.")
        spread = {"min": min(lengths), "p50": int(np.median(lengths)), "max": max(lengths)} if lengths else {}
        found = [findings[code] for code in CODES if code in findings]
        return LabelReport(name, len(lengths), sum(lengths), 0, spread, None, found, is_partial, notes, sample)
