import pytest

from tests.support.trainers import build


@pytest.mark.parametrize(
    "prompts, options, flags",
    [
        ("aaaaaaaa", {}, "--max_tokens_per_pass auto computes"),
        ("abcdefgh" * 4, {}, "--max_tokens_per_pass auto --group_by_prefix"),
        ("abcdefgh", {}, None),
        ("aaaaaaaa", {"max_tokens_per_pass": 512}, None),
    ],
)
def test_the_label_report_says_when_sharing_would_pay(prompts, options, flags):
    rows = [{"prompt": letter * 50, "completion": f"{number:02}"} for number, letter in enumerate(prompts)]
    trainer = build("sft", rows, per_device_train_batch_size=1, gradient_accumulation_steps=4, **options)
    notes = trainer.check_labels().notes
    assert flags in notes[0] if flags else not notes
