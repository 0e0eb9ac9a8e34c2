"""Load a function that is named on the command line."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl import rewards

from ..evaluation.calling import MetricReward


# The generation metrics that can be named as rewards
METRICS = ("exact_match", "chrf", "bleu", "rouge_l")


@functools.cache
def _file_module(path: Path) -> object:
    spec = importlib.util.spec_from_file_location(f"trl_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as when the file is run
    spec.loader.exec_module(module)
    return module


def _module(name: str) -> object:
    if name.endswith(".py"):
        return _file_module(Path(name).expanduser().absolute())
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def load_function(name: str, kind: str = "function") -> Callable[..., Any]:
    """`name` is `file.py:function` or `package.module.function`. Exit with a message if it cannot be loaded."""
    module, _, function = name.rpartition(":" if ".py:" in name else ".")
    try:
        return getattr(_module(module), function)
    except (ImportError, AttributeError, OSError, SyntaxError, ValueError) as error:
        raise SystemExit(f"error: cannot load the {kind} {name!r} ({error}). Name it as file.py:function.") from None


def load_reward_function(name: str) -> Callable[..., Any]:
    """As `load_function`, or one of trl's own or a generation metric by its name."""
    if name in METRICS:
        return MetricReward(name)
    if name == "get_soft_overlong_punishment":
        return rewards.get_soft_overlong_punishment(max_completion_len=1280, soft_punish_cache=256)
    if name in ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"):
        return getattr(rewards, name)
    return load_function(name, "reward function")
