import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trl.kernels import ChunkedLogProbFunction


class LargestResult(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.nbytes)
        return result


def test_a_tile_on_the_cpu_is_small():
    torch.manual_seed(0)
    hidden, weight = torch.randn(300, 4, requires_grad=True), torch.randn(20_000, 4)
    targets = torch.randint(len(weight), (len(hidden),))
    with LargestResult() as largest:
        log_probs = ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32768)[0]
        (gradient,) = torch.autograd.grad(log_probs.sum(), hidden)
    assert largest.size <= 2**22

    expected = -torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
    torch.testing.assert_close(log_probs, expected)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), hidden)[0], atol=1e-4, rtol=1e-4)
