"""PPO shares prefixes as the other trainers do."""

import pytest

from tests.prefix_sharing import test_gpu_ways, test_shared_generation
from tests.prefix_sharing.test_prefix_sharing_trainers import saving


@pytest.mark.parametrize("options, least", [({}, 2), ({"lora": True}, 2), ({"has_images": True}, 1.5)])
def test_the_same_training_on_fewer_positions(options, least):
    assert saving("PPO", **options) > least


def test_generation():
    test_shared_generation.test_trainers("ppo")


def test_no_model_runs_before_it_is_placed():
    test_gpu_ways.test_no_model_runs_before_it_is_placed("ppo")
