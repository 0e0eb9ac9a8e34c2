"""Test and time the fork on a GPU, with the torch that is installed."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from scripts.bench import steps
from scripts.series.project import Project


# These build packages and patches, or run their processes on the CPU in any case
_NOT_ON_A_GPU = ["tests/series", "tests/engines", "tests/whole/test_package.py", "tests/whole/test_make_gpu.py"]
_CASES = ["8b:sft:gsm8k", "8b:sft:banking77", "8b:dpo:banking77", "0.5b:grpo:gsm8k", "2b-vl:dpo:photos"]


def _test(words: list[str]) -> None:
    workers = ["--numprocesses", str(min(os.cpu_count() or 1, 14)), "--dist", "worksteal"]
    ignored = [f"--ignore={path}" for path in _NOT_ON_A_GPU]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    code = subprocess.call([sys.executable, "-m", "pytest", "-q", *workers, *ignored, *words], env=environment)
    if code:
        raise SystemExit(code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--data", type=Path, help="also time steps, on the public rows in this folder")
    parser.add_argument("--allow-cpu", action="store_true", help="to try this script")
    options, words = parser.parse_known_args()
    import torch

    if not (torch.cuda.is_available() or options.allow_cpu):
        raise SystemExit(f"torch {torch.__version__} finds no CUDA GPU here, so nothing was run.")
    paths = [str(Project().vendor.path), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, torch {torch.__version__}", flush=True)
    _test(words)
    if options.data:
        steps.main([str(options.data), *_CASES])


if __name__ == "__main__":
    main()
