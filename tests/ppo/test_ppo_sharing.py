"""PPO shares prefixes as the other trainers do."""

import pytest

from tests.support.shared_runs import saving


@pytest.mark.parametrize("options, least", [({}, 2), ({"lora": True}, 2), ({"has_images": True}, 1.5)])
def test_the_same_training_on_fewer_positions(options, least):
    assert saving("PPO", **options) > least
