import math

import pytest
from datasets import Dataset, load_from_disk

from trl import DPOConfig, DPOTrainer

from .tiny_checkpoints import arguments, checkpoint


@pytest.fixture
def build(tmp_path):
    Dataset.from_list([{"prompt": "Say", "chosen": " a rather long answer", "rejected": " no"}]).save_to_disk(tmp_path)

    def build(**kwargs):
        args = DPOConfig(**arguments(precompute_ref_log_probs=True, max_steps=1, **kwargs))
        return DPOTrainer(checkpoint(), args=args, train_dataset=load_from_disk(tmp_path))

    return build


@pytest.mark.parametrize(
    "first, second",
    [
        ({}, {"ld_alpha": 0.0}),
        ({"max_length": None}, {"max_length": None, "ld_alpha": 0.0}),
        ({"truncation_mode": "keep_end"}, {"truncation_mode": "keep_end", "max_length": 8}),
    ],
)
def test_a_rerun_with_other_settings_starts_at_ln_2(build, first, second):
    build(**first)
    assert build(**second).train().training_loss == pytest.approx(math.log(2), abs=1e-4)


def test_the_same_settings_reuse_the_cache(build, tmp_path):
    build(max_length=None)
    files = set(tmp_path.iterdir())
    build(max_length=None, learning_rate=0.1)
    assert set(tmp_path.iterdir()) == files
    build(max_length=None, ld_alpha=0.5)
    assert set(tmp_path.iterdir()) > files
