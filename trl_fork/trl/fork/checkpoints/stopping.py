"""Stop a script after its step, with a checkpoint, on SIGTERM, SIGHUP, SIGUSR1 or Ctrl-C."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate import PartialState
from accelerate.utils import reduce
from transformers import TrainerCallback

from .launch import LAUNCH_FILE, resuming_command
from .signals import ECHO_SECONDS, LAUNCHER, end_now, stop_signals


@dataclass
class _Request:
    has_begun: bool = False
    number: int = 0
    time: float = 0.0


_request = _Request()


def _exit_code(number: int) -> int:
    """torchrun restarts a script that fails. So one that `trl` launched tells that of the signal, and exits with 0."""
    if LAUNCH_FILE not in os.environ or not os.path.exists(os.environ[LAUNCH_FILE]):
        return 128 + number
    Path(os.environ[LAUNCH_FILE]).write_text(str(int(number)))
    return 0


def _handle(number: int, frame: object) -> None:
    if not _request.has_begun or (_request.number and time.monotonic() > _request.time + ECHO_SECONDS):
        end_now(_exit_code(number))
    if _request.number:
        return
    _request.number, _request.time = number, time.monotonic()
    try:
        is_first = os.environ.get("RANK", "0") == "0"
        os.write(2, b"\nStopping after this step, with a checkpoint. A second signal stops at once.\n" * is_first)
    except OSError:  # the terminal is gone, and any later print would end the run
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _end_with(launcher: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    end_now(128 + signal.SIGTERM)


def _end_when_asked_by_parent(numbers: list[int]) -> None:
    while signal.sigwaitinfo(numbers).si_pid != os.getppid():
        pass
    os._exit(0)


def _shield_worker() -> None:
    """A scheduler signals the dataloader's workers too, but the step that is to be finished needs them."""
    numbers = stop_signals()
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    threading.Thread(target=_end_when_asked_by_parent, args=(numbers,), daemon=True).start()


def take_signals() -> None:
    """Call it when a script starts."""
    for number in stop_signals():
        signal.signal(number, _handle)
    if hasattr(signal, "sigwaitinfo"):
        os.register_at_fork(after_in_child=_shield_worker)
    launcher = int(os.environ.pop(LAUNCHER, 0))
    if launcher in (parent.pid for parent in psutil.Process().parents()) or (launcher and os.getppid() == 1):
        threading.Thread(target=_end_with, args=(launcher,), daemon=True).start()


class StopOnSignal(TrainerCallback):
    number = 0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        _request.has_begun = True

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_asked = _request.number > 0
        if args.world_size > 1:  # one process may have got the signal a step before another
            is_asked = bool(reduce(torch.tensor(float(is_asked), device=args.device), "sum"))
        if is_asked and state.global_step < state.max_steps:
            self.number, args.save_only_model = _request.number or signal.SIGTERM, False
            control.should_save = True
            control.should_evaluate = False  # time may be short, and the resumed run makes up for it

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self.number:
            return
        if state.is_world_process_zero:
            command = resuming_command(Path(args.output_dir, f"checkpoint-{state.global_step}"))
            sys.stderr.write(f"\nStopped after step {state.global_step}. To resume:\n{command}\n")
        PartialState().wait_for_everyone()
        PartialState().destroy_process_group()
        raise SystemExit(_exit_code(self.number))
