import torch

from trl.trainer.utils import hash_module


def partitioned(value):
    """A model whose weight is as ZeRO-3 leaves it: empty, with the partition beside it."""
    model = torch.nn.Linear(2, 2, bias=False)
    model.weight.data, model.weight.ds_tensor = torch.empty(0), torch.full((2,), value)
    return model


def test_the_hash_follows_the_partitions():
    assert hash_module(partitioned(1.0)) == hash_module(partitioned(1.0)) != hash_module(partitioned(2.0))
