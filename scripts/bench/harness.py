"""Run the sides of a comparison in processes of their own, taking turns, and measure time and memory."""

import ctypes
import importlib
import multiprocessing
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Container, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from scripts.series import wheels
from scripts.series.pin import Release
from scripts.series.project import Project

from .measures import MEASURES


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20


class Result(NamedTuple):
    seconds: float  # the median of the timed runs
    memory: float  # MiB of tensors at the peak of a run, above what was held before it
    value: Any  # what the step returned
    shares: dict[str, float]  # of the time, for each kind of operator


class Loop(NamedTuple):
    """In place of a step: `run` has a loop of its own, which takes one step for each of the turns that it is given."""

    run: Callable[[Iterator[None]], None]


def arguments(**overrides: Any) -> dict[str, Any]:
    """Quiet training arguments: float32 on a CPU, and bf16 mixed precision on a GPU."""
    import torch

    gpu = torch.cuda.is_available()
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "output_dir": tempfile.gettempdir()}
    return quiet | {"bf16": gpu, "use_cpu": not gpu} | overrides


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def sampled_memory(step: Callable[[], Any]) -> float:
    """MiB of the process's anonymous memory at the peak of a slow step (Linux with glibc only)."""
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


def _turns(connection: Any, values: list[Any]) -> Generator[None, None, None]:
    """Yields whenever a step is asked for, and measures until it is resumed."""
    while (request := connection.recv()) != "done":
        with MEASURES[request]() as measured:
            yield
        if sys.platform == "linux":  # or each side would hold its peak while the others run
            ctypes.CDLL("libc.so.6").malloc_trim(0)
        connection.send((*measured, values.pop() if values else None))


def _unpack(release: Release, folder: Path) -> None:
    project = Project()
    if release == project.pin().release and project.vendor.path.exists():  # which needs no download
        project.vendor.run("archive", "--output", str(folder / "trl.tar"), "base", "trl")
        shutil.unpack_archive(folder / "trl.tar", folder)
    else:
        wheels.extract(wheels.fetch(release), "trl", folder)


def _serve(connection: Any, release: Release | None) -> None:
    os.environ |= dict.fromkeys(["TRL_EXPERIMENTAL_SILENCE", "TQDM_DISABLE", "HF_HUB_DISABLE_TELEMETRY"], "1")
    warnings.simplefilter("ignore")
    sys.stdout = open(os.devnull, "w")
    with tempfile.TemporaryDirectory() as folder:
        if release is not None:
            _unpack(release, Path(folder))
        sys.path.insert(0, str(Project().vendor.path) if release is None else folder)
        is_fork = Path(importlib.import_module("trl").__path__[0], "fork").exists()
        if is_fork != (release is None):
            raise SystemExit("The fork is not installed. Run `make venv`, and use .venv/bin/python.")
        while (build := connection.recv()) is not None:
            step = build()
            values: list[Any] = []
            if isinstance(step, Loop):
                step.run(_turns(connection, values))
            else:
                for _ in _turns(connection, values):
                    values.append(step())


class Side:
    """A process that has one trl imported: `release`, or the fork if that is `None`."""

    def __init__(self, release: Release | None = None, **options: Any) -> None:
        self.options = options
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, release))
        self.process.start()
        theirs.close()  # so that its failure ends the wait for an answer

    def ask(self, request: Any) -> Any:
        self.connection.send(request)
        return self.connection.recv()

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, *error: Any) -> None:
        if error[0] is None:
            self.connection.send(None)
        else:
            self.process.kill()
        self.process.join()


def compare(
    sides: dict[str, Side], build: Callable[..., Any], repeats: int, profile: Container[str] | None = None
) -> dict[str, Result]:
    """On each side, make a step with `build(**side.options)` and warm it up. Then time the sides in turn, and profile those named, or all."""
    for side in sides.values():
        side.connection.send(partial(build, **side.options))
        side.ask("time")
    runs = [{name: side.ask("time") for name, side in sides.items()} for _ in range(repeats)]
    results = {}
    for name, side in sides.items():
        memory, shares, _ = side.ask("profile") if profile is None or name in profile else (0.0, {}, None)
        results[name] = Result(statistics.median(run[name][0] for run in runs), memory, runs[-1][name][1], shares)
        side.connection.send("done")
    return results


def print_row(*cells: Any) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
