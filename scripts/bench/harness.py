"""Run the sides of a comparison in processes of their own, taking turns, and measure time and memory."""

import ctypes
import importlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scripts.series import wheels
from scripts.series.pin import Release


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20


class Result(NamedTuple):
    seconds: float  # the median of the timed runs
    memory: float  # MiB at the peak of a run, above what was held before it
    value: Any  # what the step returned


def arguments(**overrides: Any) -> dict[str, Any]:
    """Quiet training arguments: float32 on a CPU, and bf16 mixed precision on a GPU."""
    import torch

    gpu = torch.cuda.is_available()
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "output_dir": tempfile.gettempdir()}
    return quiet | {"bf16": gpu, "use_cpu": not gpu} | overrides


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak_memory(step: Callable[[], Any]) -> float:
    """MiB of GPU memory if there is a GPU, and else of the process's anonymous memory (Linux with glibc only)."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / MIB
    # Have glibc give large blocks back at once, so that the resident size follows what is really in use
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(-3, 65536)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS") - _status("RssFile")
    step()
    peak = _status("VmHWM") - _status("RssFile")
    libc.mallopt(-3, 32 * MIB)
    return max(peak - before, 0) / MIB


def sampled_memory(step: Callable[[], Any]) -> float:
    """Like `peak_memory` on a CPU, for a slow step that maps large files, whose pages would blur the kernel's peak."""
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    before = peak = _status("RssAnon")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(step)
        while wait([running], timeout=0.05).not_done:
            peak = max(peak, _status("RssAnon"))
        running.result()
    return (peak - before) / MIB


def timed(step: Callable[[], Any]) -> tuple[float, Any]:
    import torch

    start = time.perf_counter()
    value = step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, value


def _serve(connection: Any, release: Release | None) -> None:
    os.environ |= dict.fromkeys(["TRL_EXPERIMENTAL_SILENCE", "TQDM_DISABLE", "HF_HUB_DISABLE_TELEMETRY"], "1")
    warnings.simplefilter("ignore")
    sys.stdout = open(os.devnull, "w")
    with tempfile.TemporaryDirectory() as folder:
        if release is not None:
            wheels.extract(wheels.fetch(release), "trl", Path(folder))
            sys.path.insert(0, folder)
        is_fork = Path(importlib.import_module("trl").__path__[0], "prefix_sharing").exists()
        if is_fork != (release is None):
            raise SystemExit("The fork is not installed. Run `make venv`, and use .venv/bin/python.")
        step: Any = None
        while (request := connection.recv()) is not None:
            if callable(request):
                step = request()
                connection.send(None)
            else:
                connection.send(peak_memory(step) if request == "memory" else timed(step))


class Side:
    """A process that has one trl imported: `release`, or the fork if that is `None`."""

    def __init__(self, release: Release | None = None, **options: Any) -> None:
        self.options = options
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, release))
        self.process.start()

    def ask(self, request: Any) -> Any:
        self.connection.send(request)
        return self.connection.recv()

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, *error: Any) -> None:
        if self.process.is_alive():
            self.connection.send(None)
        self.process.join()


def compare(sides: dict[str, Side], build: Callable[..., Callable[[], Any]], repeats: int) -> dict[str, Result]:
    """On each side, make a step with `build(**side.options)` and warm it up. Then time the sides in turn."""
    for side in sides.values():
        side.ask(partial(build, **side.options))
        side.ask("time")
    runs = [{name: side.ask("time") for name, side in sides.items()} for _ in range(repeats)]
    return {
        name: Result(statistics.median(run[name][0] for run in runs), side.ask("memory"), runs[-1][name][1])
        for name, side in sides.items()
    }


def print_row(*cells: Any) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
