from operator import itemgetter

from datasets import Dataset

from trl import unpair_preference_dataset


def test_a_stream_alternates_its_labels_and_keeps_every_row():
    pairs = Dataset.from_list([{"prompt": f"q{i}", "chosen": f"c{i}", "rejected": f"r{i}"} for i in range(9)])
    rows = list(unpair_preference_dataset(pairs.to_iterable_dataset()))
    assert [row["label"] for row in rows] == [True, False] * 9
    assert sorted(rows, key=itemgetter("completion")) == list(unpair_preference_dataset(pairs))
    assert all(row["prompt"] != following["prompt"] for row, following in zip(rows, rows[1:], strict=False))
