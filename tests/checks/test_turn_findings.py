"""The check says when turns that are not the assistant's are trained."""

import pytest

from tests.support.tiny_checkpoints import assistant, user
from tests.support.trainers import build


AGENT = {"messages": [*user("Q?"), *assistant("Wait."), {"role": "tool", "content": "R"}, *assistant("A.")]}
SHAREGPT = {"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "A."}]}


@pytest.mark.parametrize(
    "row, is_named", [(AGENT, True), (SHAREGPT, True), ({"messages": AGENT["messages"][:2]}, False)]
)
def test_a_warning_names_assistant_only_loss(row, is_named, caplog):
    build("sft", [row], max_steps=1).train()
    assert ("assistant_only_loss=True" in caplog.text) == is_named
    report = build("sft", [row], assistant_only_loss=True).check_labels()
    assert not report.findings and report.others_share == 0


def test_the_report_gives_the_share():
    report = build("sft", [SHAREGPT]).check_labels()
    # One token a byte: "user\nQ?", its end and line break; the answer's header; "A.", its end and line break
    assert report.others_share == pytest.approx((9 + 11) / (9 + 11 + 4))
    assert "83.3% are not the assistant's" in str(report)


def test_a_large_dataset_has_its_share_from_a_sample_and_its_findings_from_every_row():
    long, short = ({"messages": user("Q" * length) + assistant("A.")} for length in (42, 2))
    report = build("sft", [long, short] * 750 + [AGENT]).check_labels()
    assert report.others_share == pytest.approx((60 + 20) / (64 + 24), abs=0.01)
    assert [(finding.code, finding.rows) for finding in report.findings] == [("others_trained", [1500])]
    assert "from about 500 random rows" in str(report)
