import pytest

from trl.trainer.kto_trainer import DataCollatorForUnpairedPreference


def collate(labels):
    rows = [{"prompt_ids": [1], "completion_ids": [2], "label": label} for label in labels]
    return DataCollatorForUnpairedPreference(pad_token_id=0)(rows)["label"].bool().tolist()


@pytest.mark.parametrize("labels", [(True, False), (1, 0), (1, -1), (1.0, -1.0)])
def test_two_classes(labels):
    assert collate(labels) == [True, False]


def test_a_rating_is_refused():
    with pytest.raises(ValueError, match="but got 2"):
        collate([1, 2])
