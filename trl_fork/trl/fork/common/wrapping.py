"""Step around a function of upstream's, which then needs only a decorator."""

import functools
from collections.abc import Callable
from typing import Any


Function = Callable[..., Any]


def around(ours: Function) -> Callable[[Function], Function]:
    """Make `ours` a decorator. It gets the decorated function, and then that function's arguments."""

    def decorate(theirs: Function) -> Function:
        @functools.wraps(theirs)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return ours(theirs, *args, **kwargs)

        return wrapper

    return decorate
