from types import SimpleNamespace

from trl.fork.checks.labels.codes import Fault
from trl.fork.checks.labels.findings import Findings
from trl.fork.checks.labels.report import Finding


def finding(code, dataset="train"):
    args = SimpleNamespace(accept_label_findings=["no_signal"])
    return Finding.of(Fault(code, "A cause."), None, dataset, args)


def test_a_finding_is_warned_of_once_for_each_dataset_unless_it_is_accepted(caplog):
    findings = Findings()
    for item in (finding("truncated"), finding("truncated"), finding("truncated", "eval"), finding("no_signal")):
        findings.add(item)
    assert [item.code for item in findings.items] == ["truncated", "truncated", "no_signal"]
    findings.repeat()
    assert (caplog.text.count("truncated:"), caplog.text.count("no_signal")) == (4, 0)
