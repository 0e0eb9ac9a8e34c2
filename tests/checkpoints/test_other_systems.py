"""The branches that only Windows and macOS reach."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import torch

from trl.fork.checkpoints import signals
from trl.fork.compute.passes.measuring import free_memory


AS_WINDOWS = """
import signal, subprocess, sys
from trl.fork.checkpoints import signals, stopping
for name in ("SIGHUP", "SIGUSR1", "sigwaitinfo", "pthread_sigmask"):
    delattr(signal, name)
signals.signal = type(signal)("signal")
vars(signals.signal).update({name: value for name, value in vars(signal).items() if name != "SIGKILL"})
stopping.take_signals()
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid, flush=True)
signal.raise_signal(signal.SIGINT)
"""


def test_ctrl_c_ends_a_script_and_its_children_without_the_signals_of_posix():
    # It returns only once the child, which has the same pipe, is gone
    result = subprocess.run([sys.executable, "-c", AS_WINDOWS], capture_output=True, text=True, timeout=300)
    assert result.returncode == 130 and result.stdout.split()[-1].isdigit(), result.stderr


def test_the_launcher_waits_where_it_cannot_pass_a_signal_on(monkeypatch):
    def refuse(number):
        raise ValueError("only SIGTERM, CTRL_C_EVENT and CTRL_BREAK_EVENT signals are supported on Windows")

    monkeypatch.setattr(psutil.Process, "children", lambda self: [SimpleNamespace(send_signal=refuse)])
    monkeypatch.setattr(signals.logging, "disable", lambda level: None)
    launch = signals.passes_signals_on(lambda *_: signal.raise_signal(signal.SIGINT) or 7)
    assert launch(None, None, SimpleNamespace(argv=["sft"])) == 7


def test_free_memory_without_cgroups_or_limits(monkeypatch, tmp_path):
    monkeypatch.delattr(psutil, "RLIMIT_DATA", raising=False)
    monkeypatch.setattr("trl.fork.compute.passes.measuring._CGROUP", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert free_memory(torch.device("cpu")) == free_memory(torch.device("mps")) == 5000
    (tmp_path / "memory.max").write_text("3000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 7\n")
    assert free_memory(torch.device("cpu")) == 2000
