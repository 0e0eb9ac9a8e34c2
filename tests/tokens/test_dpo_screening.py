import pytest
from datasets import Dataset

from tests.support.tiny_checkpoints import arguments, checkpoint
from trl import DPOConfig, DPOTrainer


def prepare(prompt_lengths, answers=None, stream=False, **kwargs):
    answers = answers or [("yes", "no")] * len(prompt_lengths)
    rows = [
        {"prompt": "x" * length, "chosen": chosen, "rejected": rejected, "id": index}
        for index, (length, (chosen, rejected)) in enumerate(zip(prompt_lengths, answers, strict=True))
    ]
    dataset = Dataset.from_list(rows).to_iterable_dataset() if stream else Dataset.from_list(rows)
    args = DPOConfig(**arguments(max_length=10, max_steps=1, **kwargs))
    return [row["id"] for row in DPOTrainer(checkpoint(), args=args, train_dataset=dataset).train_dataset]


def test_dropped_rows_are_named(caplog):
    assert prepare([8, 9, 2, 30]) == [0, 2]  # BOS makes each prompt one token longer
    assert "rows_dropped in 2 rows (1, 3) of the train dataset" in caplog.text
    assert "Row 1 of the train dataset: it has 10 prompt tokens" in caplog.text and "Raise `max_length`" in caplog.text


def test_a_stream_names_each_dropped_row_once(caplog):
    assert prepare([30, 2], stream=True) == [1]
    assert caplog.text.count("Row 0 of the train dataset: it has 31 prompt tokens") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_nothing_left_is_an_error(stream):
    with pytest.raises(ValueError, match="No row of the train dataset is left.*max_length=10"):
        prepare([20, 30], stream=stream)


def test_identical_answers_are_counted(caplog):
    assert prepare([2, 2, 6], [("a", "a"), ("a", "b"), ("same 1", "same 2")]) == [0, 1, 2]
    assert "identical_answers in 2 rows (0, 2)" in caplog.text


def test_keep_end_drops_nothing(caplog):
    assert prepare([2, 30], truncation_mode="keep_end") == [0, 1]
    assert "rows_dropped" not in caplog.text
