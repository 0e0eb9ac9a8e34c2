"""Call reward functions as `GRPOTrainer` does. A generation metric can be one."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trl.trainer.utils import get_callable_name

from ..data.dataset import Row
from ..data.layouts.known import REFERENCE
from .metrics import resolve_metrics, scored_text
from .responses import ResponseParser


RewardFunction = Callable[..., Any]

REWARD = "reward/"  # before the name of each, among the scores
_ENDING = 16  # tokens
_ALWAYS_GIVEN = "prompts prompt_endings completions completion_ids trainer_state log_extra log_metric".split()


def refuse_missing_arguments(function: RewardFunction, columns: Collection[str]) -> None:
    """Raise if `function` needs an argument that is neither a column nor always given."""
    for parameter in inspect.signature(function).parameters.values():
        is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if is_named and parameter.default is parameter.empty and parameter.name not in (*columns, *_ALWAYS_GIVEN):
            raise ValueError(
                f"The reward function `{get_callable_name(function)}` needs `{parameter.name}`, but the columns are "
                f'{list(columns)}. Set `dataset_columns` to {{"{parameter.name}": "your_column"}}.'
            )


def by_unique_name(functions: Sequence[RewardFunction]) -> dict[str, RewardFunction]:
    """Return the functions under the names that they are logged by. A repeated name gets the function's index."""
    named: dict[str, RewardFunction] = {}
    for index, function in enumerate(functions):
        name = get_callable_name(function)
        named[f"{name}_{index}" if name in named else name] = function
    return named


def reward_arguments(
    parser: ResponseParser,
    rows: Sequence[Row],
    prompt_ids: list[list[int]],
    completion_ids: list[list[int]],
) -> dict[str, Any]:
    """Return the keyword arguments for some completions, each of which has its row in `rows`."""
    tokenizer = parser.tokenizer
    columns = {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
    prompts = columns.pop("prompt", None) or tokenizer.batch_decode(prompt_ids, skip_special_tokens=True)
    are_chats = [not isinstance(prompt, str) for prompt in prompts]
    return columns | {
        "prompts": prompts,
        "prompt_endings": tokenizer.batch_decode([ids[-_ENDING:] for ids in prompt_ids]),
        "completions": list(map(parser.for_rewards, are_chats, rows, completion_ids, prompt_ids)),
        "completion_ids": completion_ids,
        "trainer_state": None,
        "log_extra": lambda column, values: None,  # it fills GRPO's table of training completions
        "log_metric": lambda name, value: None,
    }


def _awaited(result: Awaitable[Any]) -> Any:
    """Wait in another thread, since a notebook's own has an event loop running."""

    async def wait() -> Any:
        return await result

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, wait()).result()


def call_reward_function(function: RewardFunction, arguments: dict[str, Any]) -> list[float | None]:
    rewards = function(**arguments)
    rewards = _awaited(rewards) if inspect.isawaitable(rewards) else rewards
    count = len(arguments["completions"])
    if not hasattr(rewards, "__len__") or len(rewards) != count:
        raise ValueError(
            f"The reward function `{get_callable_name(function)}` returned {str(rewards)[:80]} for {count} completions. "
            "It must return a list with one number, or `None`, for each."
        )
    return [None if reward is None else float(reward) for reward in rewards]


class MetricReward:
    def __init__(self, name: str) -> None:
        self.__name__ = name  # under which trainers log it
        self.metric = resolve_metrics([name])[0].function

    def __call__(self, completions: list[Any], **columns: Any) -> list[float]:
        predictions = [scored_text(item if isinstance(item, str) else item[-1]) for item in completions]
        pairs = zip(predictions, map(scored_text, map(json.loads, columns[REFERENCE])), strict=True)
        return [self.metric([prediction], [reference]) for prediction, reference in pairs]
