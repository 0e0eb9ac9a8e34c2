"""Whatever was warned of while a dataset was loaded, read and screened, as findings."""

from datasets import Dataset
from transformers import TrainingArguments

from ...data.layouts.storage import Data, noted_warnings
from ...data.media.scanning import ROW_INDEX
from ...tokens.prepared import Prepared
from ...tokens.verdicts import BAD, DROPPED, NOTES, UNTRAINED, VERDICT, Verdict, verdict_of
from .codes import Fault
from .report import Finding


VERDICT_CODES = {
    BAD: "rows_skipped",
    DROPPED: "rows_dropped",
    UNTRAINED: "no_trained_tokens",
    "identical": "identical_answers",
    "others": "others_trained",
    "tag": "media_missing",
    "prompt": "context_differs",
    "turns": "truncated",
}


def file_findings(dataset: Data, name: str, args: TrainingArguments) -> list[Finding]:
    warnings = noted_warnings(dataset)
    return [Finding.of(Fault("file_warning", " ".join(warnings)), None, name, args)] if warnings else []


def stored_verdicts(dataset: Data) -> dict[int, Verdict]:
    """Return what screening found, by row. A stream's verdicts are only known as it is read."""
    if not isinstance(dataset, Dataset) or VERDICT not in dataset.column_names:
        return {}
    plain = dataset.with_format(None)
    numbers = plain[ROW_INDEX][:] if ROW_INDEX in dataset.column_names else range(len(dataset))
    return {
        number: verdict_of({VERDICT: text}) for number, text in zip(numbers, plain[VERDICT][:], strict=True) if text
    }


def reading_findings(
    prepared: Prepared, verdicts: dict[int, Verdict], name: str, args: TrainingArguments
) -> list[Finding]:
    findings: dict[str, Finding] = {}
    for number, verdict in verdicts.items():
        for kind, detail in verdict.items():
            if kind not in findings:
                causes = {BAD: detail, DROPPED: f"Row {number} {detail}", UNTRAINED: f"Row {number} {detail}"}
                cause = causes.get(kind) or f"These rows {NOTES[kind].format(detail)}"
                findings[kind] = Finding.of(Fault(VERDICT_CODES[kind], cause), None, name, args)
            findings[kind].rows.append(number)
    columns = [Finding.of(Fault("column_ignored", text), None, name, args) for text in prepared.warnings]
    return [*findings.values(), *columns, *file_findings(prepared.source, name, args)]
