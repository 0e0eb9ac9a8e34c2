"""Gated DeltaNet layers (Qwen3.5, Qwen3-Next) over a packed row."""

from typing import Any

from torch import Tensor, nn

from .chains import ARGUMENT, Chains
from .kernels import copies


def is_mixer(module: nn.Module) -> bool:
    return type(module).__name__.endswith("GatedDeltaNet")


def _as_paths(values: Tensor, chains: Chains) -> Tensor:
    """From `(1, tokens, size)` to `(chains, longest path, size)`. What pads a path comes after it, and so is unseen."""
    return copies(values[0], chains.paths.flatten()).unflatten(0, chains.paths.shape)


def _as_row(values: Tensor, chains: Chains) -> Tensor:
    return values.flatten(0, 1).index_select(0, chains.own.to(values.device))[None]


class _Rescan:
    """
    Gives a mixer each whole path as a row, so that its convolution and its state are right with any kernel.

    Its projections, which are most of its arithmetic, still get each token once.
    """

    chains: Chains | None = None

    def enter_mixer(self, mixer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self.chains = kwargs.pop(ARGUMENT, None)
        if self.chains is not None:
            if self.chains.listener is not None:
                self.chains.listener(mixer, None)
            kwargs |= {"hidden_states": _as_paths(kwargs["hidden_states"], self.chains), "attention_mask": None}
        return args, kwargs

    def leave_mixer(self, mixer: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output if self.chains is None else _as_row(output, self.chains)

    def enter_projection(self, projection: nn.Module, args: Any) -> Any:
        return args if self.chains is None else (_as_row(args[0], self.chains),)

    def leave_projection(self, projection: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output if self.chains is None else _as_paths(output, self.chains)


def route_recurrence(mixer: Any) -> None:
    """Make a mixer follow the chains in the calls that bring them, and only in those."""
    if hasattr(mixer, "_rescan"):
        return
    rescan = mixer._rescan = _Rescan()
    mixer.register_forward_pre_hook(rescan.enter_mixer, with_kwargs=True)
    mixer.register_forward_hook(rescan.leave_mixer)
    for name, child in mixer.named_children():
        if name.startswith(("in_proj", "out_proj")):
            child.register_forward_pre_hook(rescan.enter_projection)
            child.register_forward_hook(rescan.leave_projection)
