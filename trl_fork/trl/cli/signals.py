"""Pass SIGTERM and Ctrl-C on from the launcher to its scripts, and wait for them."""

import functools
import logging
import os
import shlex
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil


SIGNALS = (signal.SIGINT, signal.SIGTERM)
LAUNCHER, COMMAND = "TRL_LAUNCHER_PID", "TRL_LAUNCHER_COMMAND"


def _signal_children(number: int, recursive: bool) -> int:
    children = psutil.Process().children(recursive)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.send_signal(number)
    return len(children)


def end_now(number: int) -> None:
    _signal_children(signal.SIGKILL, recursive=True)
    os._exit(128 + number)


def passes_signals_on(launch: Callable[..., int]) -> Callable[..., int]:
    """Decorates the command that launches a script."""

    @functools.wraps(launch)
    def wrapper(command: Any, args: Any, context: Any) -> int:
        received: list[int] = []

        def handle(number: int, frame: object) -> None:
            received.append(number)
            if len(received) > 1 or not _signal_children(number, recursive=False):
                end_now(number)
            logging.disable(logging.ERROR)  # torchrun would report the stop as a failure

        added = {LAUNCHER: str(os.getpid()), COMMAND: shlex.join(["trl", *context.argv])}
        # torchrun would take these signals itself, and kill its workers after 30 seconds
        added["PET_SIGNALS_TO_HANDLE"] = os.environ.get("PET_SIGNALS_TO_HANDLE", "SIGHUP,SIGQUIT")
        os.environ.update(added)
        is_main = threading.current_thread() is threading.main_thread()
        handlers = {number: signal.signal(number, handle) for number in SIGNALS if is_main}
        try:
            return launch(command, args, context)
        except (Exception, SystemExit):
            if not received:
                raise
            return 128 + received[0]
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for name in added:
                del os.environ[name]

    return wrapper
