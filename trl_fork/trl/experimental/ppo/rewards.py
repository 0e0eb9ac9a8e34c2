"""Reward functions that are called as `GRPOTrainer` calls them."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from ...trainer.utils import get_callable_name
from .batches import Batch


def _awaited(result: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await result

    with ThreadPoolExecutor(1) as pool:  # this thread may already run a loop, as in a notebook
        return pool.submit(asyncio.run, wait()).result()


class RewardFunctions:
    """Sums the user's functions, each times its weight. One that returns `None` for a row does not apply to it."""

    def __init__(self, functions: Any, has_reward_model: bool, weights: list[float] | None) -> None:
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
        self.functions: dict[str, Callable[..., Any]] = {}
        for index, function in enumerate(functions):
            name = get_callable_name(function)
            self.functions[f"{name}_{index}" if name in self.functions else name] = function
        self._logged: defaultdict[str, list[float]] = defaultdict(list)

    def _arguments(self, trainer: Any, batch: Batch, rows: list[Any]) -> dict[str, Any]:
        tokenizer, (prompt_ids, completion_ids) = trainer.prompt_collator.tokenizer, batch.unpadded()
        rows = [row if isinstance(row, Mapping) else {} for row in rows]
        columns = {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
        prompts = columns.pop("prompt", None) or tokenizer.batch_decode(prompt_ids, skip_special_tokens=True)
        texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        return (
            columns
            | batch.columns
            | {
                "prompts": prompts,
                "prompt_endings": tokenizer.batch_decode([ids[-16:] for ids in prompt_ids]),
                "completions": completions,
                "completion_ids": completion_ids,
                "trainer_state": trainer.state,
                "log_extra": lambda column, values: None,  # it fills GRPO's table of training completions
                "log_metric": lambda name, value: self._logged[name].append(float(value)),
            }
        )

    def __call__(self, trainer: Any, batch: Batch, indices: list[int], dataset: Any) -> Tensor:
        """Return each row's sum. It is NaN if a function says so, or if nothing scores the row."""
        self._logged.clear()
        totals, is_scored = [0.0] * len(batch), [self.has_reward_model] * len(batch)
        kwargs = self._arguments(trainer, batch, [dataset[index] for index in indices]) if self.functions else {}
        for (name, function), weight in zip(self.functions.items(), self.weights, strict=True):
            rewards = function(**kwargs)
            rewards = _awaited(rewards) if inspect.isawaitable(rewards) else rewards
            if not hasattr(rewards, "__len__") or len(rewards) != len(batch):
                raise ValueError(
                    f"The reward function `{name}` returned {str(rewards)[:80]} for {len(batch)} completions. It must "
                    "return a list with one number, or `None`, for each."
                )
            for row, reward in enumerate(rewards):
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
