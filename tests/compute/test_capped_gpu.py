"""The retry and `"auto"` on a real device, of which the process may use only a little."""

import gc

import pytest
import torch

from tests.support.tiny_checkpoints import checkpoint
from tests.support.trainers import build, trained_weights


pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="It caps a GPU's memory")

ROWS = [{"input_ids": [20 + (row * place + row) % 90 for place in range(500)]} for row in range(64)]


def train(**options):
    options |= {"per_device_train_batch_size": 64, "max_steps": 2, "optim": "sgd", "learning_rate": 0.02}
    model = checkpoint(intermediate_size=8192)  # whose two layers keep 8 GB of such a batch
    return trained_weights(build("sft", ROWS, model, gradient_checkpointing=False, **options))


@pytest.mark.parametrize("budget", [None, "auto"])
def test_a_run_fits_in_three_gibibytes(budget, caplog):
    expected = train(max_tokens_per_pass=1000)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 3 * 2**30) / torch.cuda.mem_get_info()[1]
    )
    try:
        weights = train(max_tokens_per_pass=budget)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)
    assert ("A step ran out of memory" in caplog.text) == (budget is None)
