"""Pass the signals that stop a run on from the launcher to its scripts, and wait for them."""

import functools
import logging
import os
import shlex
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil

from .launch import COMMAND, LAUNCH_FILE


LAUNCHER = "TRL_LAUNCHER_PID"
ECHO_SECONDS = 1.0  # within which a second signal is the same request, from a terminal, a scheduler or a wrapper


def stop_signals() -> list[int]:
    """`nohup` has SIGHUP ignored, and then it stays so."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]
    return [number for number in numbers if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]


def _signal_children(number: int, recursive: bool) -> int:
    children = psutil.Process().children(recursive)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.send_signal(number)
    return len(children)


def end_now(code: int) -> None:
    _signal_children(signal.SIGKILL, recursive=True)
    os._exit(code)


def launch_with_accelerate(args: Any) -> None:
    """On the main thread, accelerate would take SIGTERM itself, and kill the script after five seconds."""
    from accelerate.commands.launch import launch_command

    torchrun_log = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    torchrun_log.addFilter(lambda record: "child thread" not in record.getMessage())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch_command, args).result()


def passes_signals_on(launch: Callable[..., int]) -> Callable[..., int]:
    """Decorates the command that launches a script."""

    @functools.wraps(launch)
    def wrapper(command: Any, args: Any, context: Any) -> int:
        received: list[tuple[int, float]] = []

        def handle(number: int, frame: object) -> None:
            received.append((number, time.monotonic()))
            if len(received) == 1 and _signal_children(number, recursive=False):
                logging.disable(logging.ERROR)  # torchrun would report the stop as a failure
            elif len(received) == 1 or received[-1][1] > received[0][1] + ECHO_SECONDS:
                end_now(128 + number)

        with tempfile.NamedTemporaryFile(prefix="trl-launch-") as file:
            added = {LAUNCHER: str(os.getpid()), LAUNCH_FILE: file.name, COMMAND: shlex.join(["trl", *context.argv])}
            # torchrun would take these signals itself, and kill its workers after 30 seconds
            added["PET_SIGNALS_TO_HANDLE"] = os.environ.get("PET_SIGNALS_TO_HANDLE", "SIGQUIT")
            if any(word.replace("-", "_").startswith("__max_restarts") for word in context.argv):
                # In torchrun's own store, a restarted worker may find the address of a dead one
                added["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
            os.environ.update(added)
            is_main = threading.current_thread() is threading.main_thread()
            handlers = {number: signal.signal(number, handle) for number in stop_signals() if is_main}
            try:
                code = launch(command, args, context)
                return 128 + int(stopped_by) if (stopped_by := file.read()) else code
            except (Exception, SystemExit):
                if not received:
                    raise
                return 128 + received[0][0]
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
                for name in added:
                    del os.environ[name]

    return wrapper
