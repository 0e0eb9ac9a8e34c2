"""The findings of a run: each is recorded and warned of once, unless the user has accepted it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...common.escaping import escape, warn
from .report import Finding, LabelReport


def _line(finding: Finding) -> str:
    where = f"{finding.summary()} of the {finding.dataset} dataset" if finding.rows else finding.code
    return f"{where}: {finding.message}"


@dataclass
class Findings:
    items: list[Finding] = field(default_factory=list)

    def has(self, code: str, dataset: str = "train") -> bool:
        return any((item.code, item.dataset) == (code, dataset) for item in self.items)

    def add(self, finding: Finding, text: str | None = None) -> None:
        """Record a finding, unless its dataset has one with that code. `text` replaces the usual warning."""
        if self.has(finding.code, finding.dataset):
            return
        self.items.append(finding)
        if not finding.accepted:
            warn(f"{text or _line(finding)} (`accept_label_findings` silences this.)")

    def repeat(self) -> None:
        """Warn of each finding again, at the end of training."""
        for finding in self.items:
            if not finding.accepted:
                warn(f"Training has ended with the finding {_line(finding)}")


def refusal(reports: Iterable[LabelReport]) -> str:
    """Return the message that stops training on the reports' errors. It is empty if they have none."""
    errors = [finding for report in reports for finding in report.errors]
    if not errors:
        return ""
    lines = [escape(f"- {item.dataset} dataset: {item.summary()}. {item.message}") for item in errors]
    codes = list(dict.fromkeys(item.code for item in errors))
    return "\n".join(["The label check found errors:", *lines, f"To train anyway, set accept_label_findings={codes}."])
