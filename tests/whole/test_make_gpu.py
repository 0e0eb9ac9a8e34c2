"""`make gpu` fails without a GPU, and its code runs at a tiny size on the CPU."""

import os
import subprocess
import sys
from pathlib import Path


def run(*command):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


def test_without_a_gpu():
    result = run("make", "gpu", f"PYTHON={sys.executable}")
    assert result.returncode and "finds no CUDA GPU" in result.stderr


def test_at_a_tiny_size():
    result = run(sys.executable, "-m", "scripts.gpu", "--tiny", "tests", "online")
    assert result.returncode == 0, result.stdout + result.stderr
    rows = {cells[1]: cells for line in result.stdout.splitlines() if len(cells := f" {line}".split(" | ")) > 5}
    assert "1 passed" in result.stdout
    stock, shared = map(int, rows["GRPO"][6:8])
    assert float(rows["GRPO"][3]) > 0 and stock >= shared >= 0
