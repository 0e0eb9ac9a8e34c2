"""`make gpu` fails without a GPU, and its parts run at a tiny size on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny_checkpoints import checkpoint


def run(*command):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


def test_without_a_gpu():
    result = run("make", "gpu", f"PYTHON={sys.executable}")
    assert result.returncode and "finds no CUDA GPU" in result.stderr


def test_the_tests_run():
    result = run(sys.executable, "-m", "scripts.gpu", "--allow-cpu", "tests/common", "-n0")
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


def test_the_benchmark_compares_the_same_step(tmp_path):
    (tmp_path / "gsm8k").mkdir()
    rows = [json.dumps({"question": f"What is {n} and 1?", "answer": str(n + 1)}) for n in range(256)]
    (tmp_path / "gsm8k/test.jsonl").write_text("\n".join(rows))
    options = ["--tokenizer", checkpoint(), "--steps", "1", "--batch", "2", "--accumulation", "1"]
    result = run(sys.executable, "-m", "scripts.bench.steps", tmp_path, "narrow:sft:gsm8k", *options)
    assert result.returncode == 0, result.stderr
    stock, ours = map(float, result.stdout.splitlines()[-1].split(" | ")[-1].strip(" |").split(" and "))
    assert stock == pytest.approx(ours, rel=1e-2)
