import numpy as np
import pytest
from datasets import Dataset

from tests.support.tiny_checkpoints import arguments, load
from trl import SFTConfig
from trl.fork.tokens.prepared import Prepared
from trl.fork.tokens.render import Renderer
from trl.fork.tokens.truncation import Truncation


def random_rows(count=300):
    """Each row trains a few tokens, or none, anywhere. Its `number` says which it is."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        ids = rng.integers(5, 200, rng.integers(1, 20))
        labels = np.where(rng.random(len(ids)) < 0.15, ids, -100)
        rows.append({"input_ids": ids.tolist(), "labels": labels.tolist(), "number": number})
    return rows


def prepared_for(dataset, is_packed=False, **options):
    truncation = Truncation.of(SFTConfig(**arguments(max_length=6, **options)), is_packed)
    return Prepared("train", Renderer(load()[1]), dataset, dataset, dataset, truncation=truncation)


@pytest.mark.filterwarnings("ignore:.*keep_end")
@pytest.mark.parametrize("form", ["table", "shuffled", "stream"])
@pytest.mark.parametrize(("mode", "kept"), [("keep_start", slice(6)), ("keep_end", slice(-6, None))])
def test_the_recorded_fate_is_what_becomes_of_the_row(form, mode, kept):
    table = Dataset.from_list(random_rows())
    table = table.shuffle(seed=0) if form == "shuffled" else table
    dataset = table.to_iterable_dataset() if form == "stream" else table
    prepared = prepared_for(dataset, truncation_mode=mode)
    left = prepared.screen(dataset, None, None)

    expected = [row for row in table if max(row["labels"][kept]) > 0]
    assert 0 < len(expected) < len(table) and list(left) == expected
    finals = [row for row in map(prepared.final_row, prepared.whole) if row is not None]
    assert [(row["number"], row["labels"]) for row in finals] == [
        (row["number"], row["labels"][kept]) for row in expected
    ]


def test_the_cut_in_arrow_keeps_each_row_beside_its_other_columns():
    dataset = Dataset.from_list(random_rows()).shuffle(seed=0)
    cut = prepared_for(dataset).truncation.cut_in_arrow(dataset)
    assert list(cut) == [row | {"input_ids": row["input_ids"][:6], "labels": row["labels"][:6]} for row in dataset]


def test_each_dropped_row_is_named_with_its_cause(caplog):
    labels = [[7] * 8, [-100] * 8, [-100] * 6 + [7, 7], [-100] * 5 + [7] * 3]
    dataset = Dataset.from_dict({"input_ids": [[7] * 8] * 4, "labels": labels}).with_format("torch")
    left = prepared_for(dataset).screen(dataset, None, None)
    assert left[:]["labels"].tolist() == [labels[0], labels[3]]
    assert "Row 1 of the train dataset has no trained token" in caplog.text
    assert "Row 2 of the train dataset has its answer at tokens 6 to 7 of 8, so max_length=6" in caplog.text


def test_packing_drops_no_row():
    dataset = Dataset.from_list(random_rows())
    assert prepared_for(dataset, is_packed=True).screen(dataset, None, None) is dataset


def test_a_stream_with_no_row_left_is_refused():
    dataset = Dataset.from_dict({"input_ids": [[7] * 8] * 3, "labels": [[-100] * 7 + [7]] * 3}).to_iterable_dataset()
    with pytest.raises(ValueError, match="No row of the train dataset is left: all 3 are too long"):
        prepared_for(dataset).screen(dataset, None, None)
