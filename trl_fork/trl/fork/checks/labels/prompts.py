"""The check of the online trainers' rows, which have a prompt and no labels."""

from collections import Counter
from collections.abc import Iterator

from ...common.findings import Fault, Findings
from ...common.origins import Origin, naming
from ...data.dataset import Data, Row, undecoded
from ...data.layouts.turns import text_of
from ...tokens.encoder import Encoder
from ...tokens.render import Encoded, Renderer
from .conservation import markers_in, turn_markers
from .media_rules import media_faults
from .report import LabelReport, Sample, percentiles, pieces_of
from .scan import RowSelection


class PromptRules:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self.markers = turn_markers(renderer)

    def fingerprint(self) -> object:
        return self.markers

    def __call__(self, row: Row, parts: list[Encoded]) -> Iterator[Fault]:
        example = parts[0].example
        if example.is_chat:
            yield from markers_in(example.prompt, self.markers, self.renderer)
            if example.prompt[-1]["role"] == "assistant" and not example.template_kwargs.get("continue_final_message"):
                cause = "the last turn is the assistant's. Move it to a column of its own, for the reward functions."
                yield Fault("prompt_has_answer", cause, text_of(example.prompt[-1]))
        yield from media_faults(parts[0], self.renderer)


def prompt_report(dataset: Data, encoder: Encoder, findings: Findings, max_rows: int | None) -> LabelReport:
    rows, lengths, sample = RowSelection(undecoded(dataset), max_rows), Counter[int](), None
    for _, row in rows:
        with naming(Origin.of(row)):
            ids = encoder.whole([row])[0].sequences[0].ids
        lengths[len(ids)] += 1
        sample = sample or Sample(ids, [-100] * len(ids), pieces_of(encoder.renderer.tokenizer, ids))
    notes = ["The rows are prompts: what is trained is what the model generates after them.", *rows.notes]
    counts = lengths.total(), sum(lengths.elements()), 0
    return LabelReport(findings.name, *counts, percentiles(lengths), None, findings.items, rows.partial, notes, sample)
