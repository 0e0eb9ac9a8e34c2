"""Reward functions that are called as `GRPOTrainer` calls them."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from ..data.layouts.storage import Data
from ..evaluation.calling import RewardFunction, by_unique_name, call_reward_function, reward_arguments
from .batches import Batch


if TYPE_CHECKING:
    from trl.experimental.ppo.ppo_trainer import PPOTrainer


class RewardFunctions:
    """Sums the user's functions, each times its weight. One that returns `None` for a row does not apply to it."""

    def __init__(
        self,
        functions: RewardFunction | list[RewardFunction] | None,
        has_reward_model: bool,
        weights: list[float] | None,
    ) -> None:
        functions = [] if functions is None else functions if isinstance(functions, list | tuple) else [functions]
        if any(isinstance(function, nn.Module) or not callable(function) for function in functions):
            raise TypeError("`reward_funcs` takes functions. Pass a model as `reward_model`.")
        if not functions and not has_reward_model:
            raise ValueError("There is no reward. Pass `reward_model`, `reward_funcs`, or both.")
        count = has_reward_model + len(functions)
        weights = [1.0] * count if weights is None else weights
        if len(weights) != count:
            raise ValueError(
                f"`reward_weights` has {len(weights)} numbers for {count} rewards. Give one for the reward model, if "
                "there is one, and then one for each function."
            )
        self.has_reward_model = has_reward_model
        self.model_weight, self.weights = weights[0], weights[has_reward_model:]
        self.functions = by_unique_name(functions)
        self._logged: defaultdict[str, list[float]] = defaultdict(list)

    def _arguments(self, trainer: "PPOTrainer", batch: Batch, rows: list[Any]) -> dict[str, Any]:
        rows = [row if isinstance(row, Mapping) else {} for row in rows]
        arguments = reward_arguments(trainer.prompt_collator.parser, rows, *batch.unpadded())
        return arguments | batch.columns | {"trainer_state": trainer.state, "log_metric": self._log_metric}

    def _log_metric(self, name: str, value: float) -> None:
        self._logged[name].append(float(value))

    def __call__(self, trainer: "PPOTrainer", batch: Batch, indices: list[int], dataset: Data) -> Tensor:
        """Return each row's sum. It is NaN if a function says so, or if nothing scores the row."""
        self._logged.clear()
        totals, is_scored = [0.0] * len(batch), [self.has_reward_model] * len(batch)
        kwargs = (
            self._arguments(trainer, batch, trainer.prompt_collator.rows(dataset, indices)) if self.functions else {}
        )
        for (name, function), weight in zip(self.functions.items(), self.weights, strict=True):
            for row, reward in enumerate(call_reward_function(function, kwargs)):
                if reward is not None:
                    totals[row], is_scored[row] = totals[row] + weight * float(reward), True
                    self._logged[f"rewards/{name}/mean"].append(float(reward))
        totals = [total if scored else float("nan") for total, scored in zip(totals, is_scored, strict=True)]
        return torch.tensor(totals, device=batch.responses.device)

    def metrics(self) -> dict[str, float]:
        """The mean of each function in the last call, and of what it logged, over all processes."""
        merged: defaultdict[str, list[float]] = defaultdict(list)
        for name, values in gather_object(list(self._logged.items())) if self.functions else ():
            merged[name] += values
        return {name: fmean(values) for name, values in merged.items()}
