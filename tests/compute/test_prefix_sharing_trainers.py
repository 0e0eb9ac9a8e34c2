"""Each trainer trains the same weights with `prefix_sharing` as without it, on fewer positions."""

import pytest

from tests.support.shared_runs import SYSTEM, saving, train
from tests.support.tiny_checkpoints import user


NAMES = ["SFT", "Reward", "KTO", "GRPO", "RLOO"]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_text(name, lora):
    assert saving(name, lora=lora) > 2


@pytest.mark.parametrize("name", ["SFT", "KTO", "GRPO"])
def test_images(name):
    assert saving(name, has_images=True) > 1.5


def test_a_shared_token_that_is_trained_counts_for_each_row():
    assert saving("SFT", completion_only_loss=False) > 2


@pytest.mark.parametrize("options", [{"loss_type": "bnpo"}, {"top_entropy_quantile": 0.5}, {"top_k": 20}])
def test_grpo_options(options):
    assert saving("GRPO", **options) > 2


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_group_meets_in_one_pass(name):
    longest_prompt = len("".join(turn["content"] for turn in SYSTEM + user("Why???"))) + 31
    assert max(length for _, length in train(name, True)[2]) <= longest_prompt + 4 * 5


def test_rows_that_are_already_joined_are_refused():
    with pytest.raises(ValueError, match="would not be exact.*padding_free"):
        train("SFT", True, packing=True)
