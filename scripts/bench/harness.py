"""What the benchmarks share: running with stock trl or with the fork, and measuring time and memory."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from scripts.series.project import Project


SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20
_MARK = "result: "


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


def report(result: Any) -> None:
    """Hand a result to `results_of`."""
    print(f"\n{_MARK}{json.dumps(result)}", flush=True)


def results_of(module: str, words: list[str], is_stock: bool) -> list[Any]:
    """Run a module in a process that has the pinned release or the fork, and return what it reports."""
    project = Project()
    with tempfile.TemporaryDirectory() as folder:
        if is_stock:
            project.vendor.run("archive", "--output", f"{folder}/trl.tar", "base", "trl")
            shutil.unpack_archive(f"{folder}/trl.tar", folder)
        paths = [folder if is_stock else str(project.vendor.path), *filter(None, [os.environ.get("PYTHONPATH")])]
        quiet = dict.fromkeys(["TRL_EXPERIMENTAL_SILENCE", "TQDM_DISABLE", "HF_HUB_DISABLE_TELEMETRY"], "1")
        environment = os.environ | quiet | {"PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, "-m", module, *words]
        output = subprocess.check_output(command, cwd=project.root, env=environment, text=True)
    return [json.loads(line.removeprefix(_MARK)) for line in output.splitlines() if line.startswith(_MARK)]


def print_row(*cells: Any) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
