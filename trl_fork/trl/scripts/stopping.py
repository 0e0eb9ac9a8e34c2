"""Stop a script after its step, with a checkpoint, on SIGTERM or Ctrl-C."""

import os
import shlex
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

from ..cli.signals import COMMAND, LAUNCHER, SIGNALS, end_now


_ECHO_SECONDS = 1.0  # a terminal or a scheduler signals the script too, beside the launcher that passes it on


@dataclass
class _Request:
    has_begun: bool = False
    number: int = 0
    time: float = 0.0


_request = _Request()


def _handle(number: int, frame: object) -> None:
    if not _request.has_begun or (_request.number and time.monotonic() > _request.time + _ECHO_SECONDS):
        end_now(number)
    if not _request.number:
        _request.number, _request.time = number, time.monotonic()
        if os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nStopping after this step, with a checkpoint. A second signal stops at once.\n")


def _end_with(launcher: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    end_now(signal.SIGTERM)


def take_signals() -> None:
    """Call it when a script starts."""
    for number in SIGNALS:
        signal.signal(number, _handle)
    launcher = int(os.environ.pop(LAUNCHER, 0))
    if launcher in (parent.pid for parent in psutil.Process().parents()) or (launcher and os.getppid() == 1):
        threading.Thread(target=_end_with, args=(launcher,), daemon=True).start()


def _resuming_command(folder: Path) -> str:
    words = shlex.split(os.environ[COMMAND]) if COMMAND in os.environ else list(sys.orig_argv)
    if "--resume_from_checkpoint" in words:
        place = words.index("--resume_from_checkpoint")
        has_value = place + 1 < len(words) and not words[place + 1].startswith("--")
        del words[place : place + 1 + has_value]
    return shlex.join([*words, "--resume_from_checkpoint", str(folder)])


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
            # An epoch's evaluation draws random numbers, so it comes before the checkpoint, as in an unbroken run
            control.should_save = args.eval_strategy != "epoch" or state.epoch % 1 != 0

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save = control.should_save or self.number > 0

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self.number:
            return
        if state.is_world_process_zero:
            command = _resuming_command(Path(args.output_dir, f"checkpoint-{state.global_step}"))
            sys.stderr.write(f"\nStopped after step {state.global_step}. To resume:\n{command}\n")
        PartialState().wait_for_everyone()
        PartialState().destroy_process_group()
        raise SystemExit(128 + self.number)
