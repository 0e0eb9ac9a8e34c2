import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from safetensors.torch import load_file

from tests.tiny_checkpoints import checkpoint


STEPS = 60
TRL = [sys.executable, "-m", "trl.cli.main"]


def command(folder, output, processes=1, steps=STEPS):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data/train.jsonl").write_text("".join(f'{{"text": "Row {number}"}}\n' for number in range(7)))
    flags = ["sft", "--model_name_or_path", checkpoint(), "--dataset_name", str(folder / "data"), "--use_cpu"]
    flags += f"--max_steps {steps} --per_device_train_batch_size 1 --learning_rate 0.01 --bf16 false".split()
    flags += "--report_to none --save_strategy no --logging_steps 1 --disable_tqdm true".split()
    if processes > 1:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            flags += ["--nproc_per_node", "2", "--master_port", str(probe.getsockname()[1])]
    return [*flags, "--output_dir", str(folder / output)]


@contextmanager
def training(flags):
    """Yields the launcher after nine steps, and then checks that nothing outlives it."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([*TRL, *flags], env=os.environ | {"PYTHONUNBUFFERED": "1"}, **options) as launcher:
        logged = (line for line in launcher.stdout if "'loss'" in line)
        assert all(next(logged, None) for _ in range(9))
        children = psutil.Process(launcher.pid).children(recursive=True)
        try:
            yield launcher
            deadline = time.monotonic() + 10
            while any(map(is_alive, children)) and time.monotonic() < deadline:
                time.sleep(0.1)
            assert children and not any(map(is_alive, children))
        finally:
            for process in filter(is_alive, children):
                process.kill()
            launcher.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("processes, number", [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_stopped_run_resumes_by_the_printed_command(tmp_path, processes, number):
    with training(command(tmp_path, "stopped", processes)) as launcher:
        send = os.killpg if number == signal.SIGINT else os.kill  # a terminal signals the whole group
        send(launcher.pid, number)
        output = launcher.stdout.read()
        assert launcher.wait() == 128 + number
    assert "Traceback" not in output and not (tmp_path / "stopped/model.safetensors").exists()
    resume = next(line for line in output.splitlines() if line.startswith("trl sft"))
    for flags in (shlex.split(resume)[1:], command(tmp_path, "unbroken", processes)):
        subprocess.run([*TRL, *flags], check=True, capture_output=True)
    resumed, unbroken = (load_file(tmp_path / name / "model.safetensors") for name in ("stopped", "unbroken"))
    assert all(resumed[name].equal(unbroken[name]) for name in unbroken)


@pytest.mark.parametrize("numbers", [[signal.SIGKILL], [signal.SIGINT, signal.SIGTERM]])
def test_a_kill_or_a_second_signal_ends_everything(tmp_path, numbers):
    with training(command(tmp_path, "out", steps=10**6)) as launcher:
        for number in numbers:
            launcher.send_signal(number)
        assert launcher.wait(30) != 0
    assert not list(tmp_path.glob("out/checkpoint-*/trainer_state.json"))
