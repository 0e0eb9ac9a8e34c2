"""Pass the signals that stop a run on from the launcher to its scripts, and wait for them."""

import logging
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..common.wrapping import Function, around
from .launch import COMMAND, LAUNCH_FILE


LAUNCHER = "TRL_LAUNCHER_PID"
ECHO_SECONDS = 1.0  # within which a second signal is the same request, from a terminal, a scheduler or a wrapper


def stop_signals() -> list[int]:
    """`nohup` has SIGHUP ignored, and then it stays so."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]
    return [number for number in numbers if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]


def _signal_children(number: int) -> int:
    children = psutil.Process().children()
    for child in children:
        # Windows cannot send SIGINT, but there Ctrl-C has reached every process of the console
        with suppress(psutil.NoSuchProcess, ValueError):
            child.send_signal(number)
    return len(children)


def end_now(code: int) -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os._exit(code)


def launch_with_accelerate(args: Any) -> None:
    """On the main thread, accelerate would take SIGTERM itself, and kill the script after five seconds."""
    from accelerate.commands.launch import launch_command

    torchrun_log = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    torchrun_log.addFilter(lambda record: "child thread" not in record.getMessage())
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(launch_command, args).result()
        except subprocess.CalledProcessError as error:  # whose text has the command, with any token in it
            raise SystemExit(error.returncode) from None


@around
def passes_signals_on(launch: Function, command: Any, args: Any, context: Any) -> int:
    """Decorates the command that launches a script."""
    received: list[tuple[int, float]] = []

    def handle(number: int, frame: object) -> None:
        received.append((number, time.monotonic()))
        if len(received) == 1 and _signal_children(number):
            logging.disable(logging.ERROR)  # torchrun would report the stop as a failure
        elif len(received) == 1 or received[-1][1] > received[0][1] + ECHO_SECONDS:
            end_now(128 + number)

    # On Windows, no other process can write to a temporary file that is open
    with tempfile.TemporaryDirectory(prefix="trl-launch-") as folder:
        file = Path(folder, "signal")
        file.touch()
        added = {LAUNCHER: str(os.getpid()), LAUNCH_FILE: str(file), COMMAND: shlex.join(["trl", *context.argv])}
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
            return 128 + int(stopped_by) if (stopped_by := file.read_text()) else code
        except (Exception, SystemExit):
            if not received:
                raise
            return 128 + received[0][0]
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for name in added:
                del os.environ[name]
