import ast
import itertools
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from tests.support.tiny_checkpoints import checkpoint
from trl.scripts import sft


STEPS = 150
TRL = [sys.executable, "-m", "trl.cli.main"]


def command(folder, output, processes=1, steps=STEPS):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data/train.jsonl").write_text("".join(f'{{"text": "Row {number}"}}\n' for number in range(7)))
    flags = ["sft", "--model_name_or_path", checkpoint(), "--dataset_name", str(folder / "data")]
    flags += ["--use_cpu"] if torch.cuda.is_available() else []  # without a GPU, several processes need no flag
    flags += f"--max_steps {steps} --per_device_train_batch_size 1 --learning_rate 0.01 --bf16 false".split()
    flags += "--report_to none --save_strategy no --logging_steps 1 --disable_tqdm true".split()
    flags += ["--nproc_per_node", "2", "--local_addr", "127.0.0.1"] if processes > 1 else []
    return [*flags, "--output_dir", str(folder / output)]


@contextmanager
def training(flags):
    """Yields the launcher after nine steps, and then checks that nothing outlives it."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under `nohup`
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


def stop(flags, send, number):
    """Return the flags of the command that the run prints."""
    with training(flags) as launcher:
        send(launcher.pid, number)
        output = launcher.stdout.read()
        assert launcher.wait() == 128 + number
    assert "Traceback" not in output
    return shlex.split(next(line for line in output.splitlines() if line.startswith("trl sft")))[1:]


def test_ctrl_c_and_the_printed_command_give_an_unbroken_run(tmp_path):
    resume = stop(command(tmp_path, "stopped"), os.killpg, signal.SIGINT)  # a terminal signals the whole group
    assert not (tmp_path / "stopped/model.safetensors").exists()
    for flags in (resume, command(tmp_path, "unbroken")):
        sft.main(*sft.make_parser().parse_args_and_config(flags[1:]))
    resumed, unbroken = (load_file(tmp_path / name / "model.safetensors") for name in ("stopped", "unbroken"))
    assert all(resumed[name].equal(unbroken[name]) for name in unbroken)


def test_two_processes_go_on_after_a_crash_and_are_not_restarted_after_a_signal(tmp_path):
    flags = [*command(tmp_path, "out", processes=2, steps=10**6), "--max_restarts", "2"]
    flags += ["--save_strategy", "steps", "--save_steps", "8", "--save_total_limit", "1"]
    with training(flags) as launcher:
        psutil.Process(launcher.pid).children()[0].kill()
        restarted = itertools.dropwhile(lambda line: "Loading weights" not in line, launcher.stdout)
        first_log = next(line for line in restarted if "'loss'" in line)
        launcher.send_signal(signal.SIGUSR1)
        output = launcher.stdout.read()
        assert launcher.wait() == 128 + signal.SIGUSR1
    assert float(ast.literal_eval(first_log)["epoch"]) > 2, "an epoch has four steps"
    resume = shlex.split(next(line for line in output.splitlines() if line.startswith("trl sft")))
    files = {path.name for path in Path(resume[-1]).iterdir()}
    assert {"trainer_state.json", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= files


def test_a_scheduler_that_signals_every_process_twice_under_accelerate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slow.py").write_text(
        "import os, time\n"
        "def reward(prompts, **_):\n"
        f"    time.sleep(6 * os.path.exists({str(tmp_path / 'slow')!r}))  # longer than accelerate waits\n"
        "    return [0.0] * len(prompts)\n"
    )
    flags = ["grpo", *command(tmp_path, "out", steps=10**6)[1:], "--reward_funcs", "slow.reward"]
    flags += "--num_generations 2 --per_device_train_batch_size 2 --max_completion_length 2".split()
    (tmp_path / "data/train.jsonl").write_text('{"prompt": "Hi"}\n' * 50)
    with training([*flags, "--num_processes", "1", "--dataloader_num_workers", "1"]) as launcher:
        (tmp_path / "slow").touch()
        time.sleep(0.7)
        for _ in range(2):
            os.killpg(launcher.pid, signal.SIGTERM)
            time.sleep(0.02)
        output = launcher.stdout.read()
        assert launcher.wait() == 128 + signal.SIGTERM
    assert "Traceback" not in output and list(tmp_path.glob("out/checkpoint-*/optimizer.pt"))


def test_the_script_ends_when_its_launcher_is_killed(tmp_path):
    with training(command(tmp_path, "out", steps=10**6)) as launcher:
        launcher.kill()
        assert launcher.wait() == -signal.SIGKILL


def test_a_second_signal_does_not_wait_for_the_step(tmp_path):
    with training(command(tmp_path, "out", steps=10**6)) as launcher:
        for child in psutil.Process(launcher.pid).children():
            child.suspend()
        launcher.send_signal(signal.SIGHUP)
        time.sleep(1.5)
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(30) > 128


def test_a_requeued_job_goes_on_with_or_without_a_checkpoint(tmp_path, monkeypatch):
    flags = command(tmp_path, "out", steps=10**6)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with training(flags) as launcher:  # preempted with no notice
        launcher.kill()
    steps = []
    for count in ("1", "2"):
        monkeypatch.setenv("SLURM_RESTART_COUNT", count)
        steps.append(int(stop(flags, os.kill, signal.SIGUSR1)[-1].rpartition("-")[2]))
    assert steps[1] >= steps[0] + 9 >= 18
