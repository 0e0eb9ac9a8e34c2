"""Evaluation metrics of the whole dataset, which depend neither on the batch size nor on the number of processes."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from accelerate import Accelerator
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from accelerate.utils import gather_object
from torch import Tensor


_TERM = "loss term: "
_REST = f"{_TERM}the rest"

Reduction = Callable[[Tensor], Tensor]


class EvalMeans:
    """Collects each row's values during one evaluation. Rows that are repeated to fill the last batch are left out."""

    def __init__(self, dataloader: DataLoaderShard, accelerator: Accelerator) -> None:
        self.dataloader, self.accelerator = dataloader, accelerator
        sampler = getattr(dataloader, "batch_sampler", None)
        self.shard = sampler if isinstance(sampler, BatchSamplerShard) else None
        self.rows: defaultdict[str, list[list[float]]] = defaultdict(list)  # the sum and the count of each
        self.reductions: dict[str, Reduction] = {}
        self.explained = 0.0  # the sum of the terms of the current batch's loss
        self.weight: float | None = None  # the rows or tokens of the last of them

    def _real_rows(self, size: int) -> int:
        """How many of this process's `size` rows in the current batch are not repeats. They come first."""
        state = self.accelerator.gradient_state
        if self.accelerator.num_processes == 1 or not state.end_of_dataloader:
            return size
        left, index = state.remainder, self.accelerator.process_index
        if self.shard is not None and not self.shard.drop_last and hasattr(self.shard.batch_sampler, "sampler"):
            # accelerate counts the dataset's rows, but a sampler may give each of them several times
            left, index = (
                len(self.shard.batch_sampler.sampler) % self.dataloader.total_batch_size,
                self.shard.process_index,
            )
        return min(max(left - index * size, 0), size) if left > 0 else size

    def real_tokens(self, mask: Tensor) -> Tensor:
        """Return the mask of a batch's labels without those of repeated rows, however the collator lays rows out."""
        if self.shard is None or not self.accelerator.gradient_state.end_of_dataloader:
            return mask & (torch.arange(len(mask), device=mask.device) < self._real_rows(len(mask)))[:, None]
        *_, indices = self.shard
        real = indices[: self._real_rows(len(indices))]
        if len(real) == len(indices):
            return mask
        batch = self.dataloader.collate_fn([self.dataloader.dataset[index] for index in real]) if real else None
        count = 0 if batch is None else (batch["labels"][:, 1:] != -100).sum()
        return mask & (mask.flatten().cumsum(0) <= count).view_as(mask)

    def _sums(self, values: Tensor, mask: Tensor | None) -> list[list[float]]:
        mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask.bool()
        sums = values.detach().float().where(mask, 0).reshape(len(mask), -1).sum(1)
        return torch.stack([sums, mask.reshape(len(mask), -1).sum(1).to(sums)], dim=1).tolist()

    def add(self, name: str, values: Tensor, mask: Tensor | None = None, reduce: Reduction | None = None) -> None:
        """
        `values` has an entry for each row, or for each token of each row. Only those where `mask` is set count.

        The metric is their mean, or else what `reduce` makes of the rows' values.
        """
        self.rows[name] += self._sums(values, mask)[: self._real_rows(len(values))]
        if reduce is not None:
            self.reductions[name] = reduce

    def add_tokens(self, name: str, values: Tensor, real: Tensor) -> None:
        """Add a value for each token, with a mask from `real_tokens`."""
        self.rows[name] += self._sums(values, real)

    def add_lengths(self, lengths: Tensor, is_truncated: Tensor) -> None:
        """Add the lengths of an online trainer's completions."""
        self.add("completions/clipped_ratio", is_truncated)
        for name, reduce in (("mean", torch.mean), ("min", torch.min), ("max", torch.max)):
            self.add(f"completions/{name}_length", lengths, reduce=reduce)
            self.add(f"completions/{name}_terminated_length", lengths, ~is_truncated, reduce)

    def add_rewards(self, totals: Tensor, by_function: dict[str, Tensor]) -> None:
        """Add the rewards of an online trainer's completions. NaN stands for no reward."""
        self.add("reward", totals, ~totals.isnan())
        self.add("reward_std", totals, ~totals.isnan(), torch.std)
        for name, rewards in by_function.items():
            self.add(f"rewards/{name}/mean", rewards, ~rewards.isnan())
            self.add(f"rewards/{name}/std", rewards, ~rewards.isnan(), torch.std)

    def add_term(self, name: str, values: Tensor, mask: Tensor | None = None, real: Tensor | None = None) -> None:
        """Add a term of the loss, which in one batch is the mean of `values`. `real` comes from `real_tokens`."""
        every = self._sums(values, mask)
        kept = every[: self._real_rows(len(values))] if real is None else self._sums(values, real)
        self.rows[_TERM + name] += kept
        self.explained += sum(total for total, _ in every) / max(sum(count for _, count in every), 1)
        self.weight = sum(count for _, count in kept)

    def add_loss(self, loss: Tensor) -> None:
        """End a batch. What its `loss` has beyond the terms, such as a router's loss, is weighed like the last term."""
        if self.weight is not None:
            self.rows[_REST].append([(loss.detach().mean().item() - self.explained) * self.weight, self.weight])
        self.explained, self.weight = 0.0, None

    def gather(self) -> None:
        """Call this once, on every process, after the last batch."""
        gathered, self.rows = gather_object(list(self.rows.items())), defaultdict(list)
        for name, rows in gathered:
            self.rows[name] += rows

    def values(self, name: str) -> Tensor:
        """The values of the rows that have one."""
        return torch.tensor([total for total, count in self.rows.get(name, ()) if count], dtype=torch.float64)

    def term(self, name: str) -> float:
        return self._result(_TERM + name)

    def _result(self, name: str) -> float:
        if name in self.reductions:
            return self.reductions[name](self.values(name)).item()
        return sum(total for total, _ in self.rows[name]) / sum(count for _, count in self.rows[name])

    def results(self) -> dict[str, float]:
        results = {name: self._result(name) for name, rows in self.rows.items() if any(count for _, count in rows)}
        has_loss = _REST in results
        loss = sum(results.pop(name) for name in list(results) if name.startswith(_TERM))
        return results | ({"loss": loss} if has_loss and math.isfinite(loss) else {})

    def mean_of_batches(self, values: list[float]) -> float | None:
        """Weigh a value of each batch by the batch's rows. Return `None` if there is not one for each batch."""
        size = getattr(self.dataloader, "total_batch_size", None)
        left = getattr(self.dataloader, "remainder", -1)
        if size is None or left <= 0 or len(values) != len(self.dataloader) or any(map(math.isnan, values)):
            return None
        return (size * sum(values[:-1]) + left * values[-1]) / (size * (len(values) - 1) + left)
