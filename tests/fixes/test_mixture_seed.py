import json

import pytest

from trl import DatasetMixtureConfig, get_dataset


@pytest.fixture
def sources(tmp_path):
    for name, size in [("a", 100), ("b", 3)]:
        (tmp_path / name).write_text("".join(json.dumps({"text": f"{name}{i}"}) + "\n" for i in range(size)))
    return [{"path": "json", "data_files": str(tmp_path / name)} for name in "ab"]


def test_every_run_holds_out_the_same_rows(sources):
    config = DatasetMixtureConfig(datasets=sources, test_split_size=20)
    assert get_dataset(config)["test"][:] == get_dataset(config)["test"][:]
    assert get_dataset(config)["test"][:] != get_dataset(config, seed=1)["test"][:]


def test_streams_take_turns_and_give_each_row_once(sources):
    rows = [row["text"] for row in get_dataset(DatasetMixtureConfig(datasets=sources, streaming=True))["train"]]
    assert rows == ["a0", "b0", "a1", "b1", "a2", "b2", *(f"a{i}" for i in range(3, 100))]
