import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from .conftest import CLIP, CORE, DOUBLE, LOUD


VENDORED = "trl_fork/vendor/trl/core.py"


def results(output):
    """What became of the patches that git did not merge by itself."""
    return {line[20:]: line[:20].strip() for line in output.splitlines() if line[20:] in (CLIP, DOUBLE, LOUD)}


def test_to_the_newest_release_and_back(fork):
    fork.add_offer()
    before = fork.tracked()
    assert fork.series("outdated").strip() == ""
    fork.release("1.1", {"trl/core.py": CORE.replace("def unrelated", "def renamed")}, requires="numpy>=2")
    assert fork.series("outdated").strip() == "1.1"
    assert "3 of 3 patches move unaided" in fork.series("rebase", "--dry-run") and fork.tracked() == before
    output = fork.series("rebase")
    assert not results(output) and "+ numpy>=2" in output
    assert "def renamed" in (fork.root / VENDORED).read_text()
    fork.series("check")
    assert "Nothing to do" in fork.series("rebase", "1.1")
    assert "not tested" in fork.series("rebase", "--wheel", fork.index / "trl-1.0-py3-none-any.whl", "--no-test")
    assert fork.tracked() == before


def test_an_unknown_version(fork):
    assert "Could not download trl 9.9: there is no such release" in fork.series("rebase", "9.9", fails=True)
    assert "No rebase is in progress" in fork.series("rebase", "--continue", fails=True)


def test_a_conflict(fork):
    before = fork.tracked()
    fork.release("1.1", {"trl/core.py": CORE.replace("x + x + 1", "2 * x + 1")})
    assert results(fork.series("rebase", "--dry-run")) == {DOUBLE: "conflicted"}
    output = fork.series("rebase", fails=True)
    assert DOUBLE in output and VENDORED in output and "rebase --continue" in output
    assert "Conflict" in fork.series("rebase", "--continue", fails=True)  # the markers are still there
    assert "in progress" in fork.series("rebase", "1.1", fails=True)
    assert "in the middle of a move" in fork.series("export", fails=True)
    fork.series("rebase", "--abort")
    assert fork.tracked() == before
    fork.series("check")

    fork.series("rebase", fails=True)
    fork.write(VENDORED, CORE.replace("x + x + 1", "2 * x"))
    assert results(fork.series("rebase", "--continue")) == {DOUBLE: "conflicted"}
    assert "+-    return 2 * x + 1" in (fork.root / "out/rebase.diff").read_text()
    fork.series("check")


@pytest.mark.skipif(shutil.which("wiggle") is None, reason="It needs wiggle")
def test_a_change_on_the_next_line_stops_nothing(fork):
    fork.release("1.1", {"trl/core.py": CORE.replace("def double(x):", "def double(x):  # twice")})
    assert results(fork.series("rebase")) == {DOUBLE: "wiggled"}
    assert "def double(x):  # twice\n    return x + x\n" in (fork.root / VENDORED).read_text()


def test_a_clean_merge_into_an_undefined_name(fork):
    fork.release("1.1", {"trl/core.py": CORE.replace("LIMIT", "MAXIMUM")})
    assert "Undefined name `LIMIT`" in fork.series("rebase", "--dry-run")
    output = fork.series("rebase", "--no-test", fails=True)
    assert "Undefined name `LIMIT`" in output and "now on" not in output
    fork.edit(VENDORED, "LIMIT", "MAXIMUM")
    fork.git("commit", "--all", "--fixup", "HEAD")
    assert "now on trl 1.1" in fork.series("rebase", "--continue")
    fork.series("check")


def test_a_name_that_both_sides_have_added(fork):
    fork.edit(VENDORED, "def clip", "def triple(x):\n    return 3 * x\n\n\ndef clip")
    fork.add_patch("Add triple", "triple", "core.triple(1) == 3", "Forwarded: not-needed")
    fork.release(
        "1.1", {"trl/core.py": CORE.replace("def double", "def triple(x):\n    return x * 3\n\n\ndef double")}
    )
    assert "Redefinition of unused `triple`" in fork.series("rebase", "--no-test", fails=True)


@pytest.mark.parametrize("indent", ["", "def late():\n    "])
@pytest.mark.parametrize("is_carried", [False, True])
def test_an_import_of_what_upstream_has_removed(fork, indent, is_carried):
    user = f"{indent}from ..core import unrelated\n"
    changes = {"trl/core.py": CORE.replace("def unrelated", "def renamed")}
    if is_carried:
        fork.release("1.1", {"trl/old/tool.py": user})
        fork.series("rebase", "--no-test")
    else:
        fork.write("trl_fork/trl/fork/user.py", user)
    fork.release("1.2", changes | {"trl/old/tool.py": None})
    assert "cannot import name 'unrelated'" in fork.series("rebase", "--no-test", "--carry", "trl/old", fails=True)


def test_public_names_and_options_are_listed(fork):
    config = "class Config:\n    {}: int = 1\n"
    fork.release("1.1", {"trl/__init__.py": "from .core import unrelated\n", "trl/a_config.py": config.format("rate")})
    fork.series("rebase", "--no-test")
    fork.release("1.2", {"trl/a_config.py": config.format("speed")})
    output = fork.series("rebase", "--no-test")
    assert "added    Config.speed\n  removed  Config.rate\n  removed  trl.unrelated" in output


def test_failing_tests_can_be_given_up_on(fork):
    before = fork.tracked()
    fork.release("1.1", {"trl/core.py": CORE.replace("10", "11")})
    assert "test_clip" in fork.series("rebase", fails=True)
    fork.series("rebase", "--abort")
    assert fork.tracked() == before
    fork.series("check")


def test_a_change_to_a_function_that_we_stand_in_for_stops_it_once(fork):
    def release(version, words, value, other):
        body = f"    # {words}\n    if LIMIT < 0:\n        raise ValueError({words!r})\n    return {value!r}"
        fork.release(version, {"trl/core.py": CORE.replace('    return "one"', body).replace("two", other)})

    release("1.1", "Too low", "one", "two")
    fork.series("rebase", "--no-test")
    fork.write("trl_fork/vendor/trl/hook.py", "")
    trailers = "Stands-In: trl/core.py:unrelated bounds.py", "Relies-On: trl/core.py:also_unrelated bounds.py"
    fork.add_patch("Stand in", "ours", "True", "Forwarded: not-needed", *trailers)
    release("1.2", "It is too low.", "one", "2")
    output = fork.series("rebase", "--no-test")
    assert "our code reads:\n  also_unrelated" in output and "in whose place" not in output
    release("1.3", "It is too low.", "uno", "2")
    assert "does nothing:\n  unrelated" in fork.series("rebase", "--no-test", fails=True)
    assert "-    return 'one'\n+    return 'uno'" in (fork.root / "out/rebase.diff").read_text()
    assert "now on trl 1.3" in fork.series("rebase", "--continue")


def test_a_stand_in_for_nothing_is_refused(fork):
    fork.add_patch("Stand in", "ours", "True", "Stands-In: trl/core.py:gone bounds.py")
    assert "trl/core.py:gone bounds.py` names a function" in fork.series("check", fails=True)


def test_a_fault_that_upstream_mended_its_own_way_leaves_only_a_guard(fork):
    fork.edit(VENDORED, "one", "1")
    fork.add_patch("Use a digit", "digit", "core.unrelated() == '1'", f"Depends-On: {DOUBLE}")
    fork.add_offer()
    fork.release("1.1", {"trl/core.py": CORE.replace("x + x + 1", "2 * x").replace('"two"', '"two".upper()')})
    assert results(fork.series("rebase")) == {DOUBLE: "already upstream", LOUD: "already upstream"}
    patches = list((fork.root / "patches").rglob("*.patch"))
    assert len(patches) == 2 and not any("Depends-On" in path.read_text() for path in patches)
    fork.series("check")
    fork.release("1.2")  # the faults are back
    assert "guards/test_double.py" in fork.series("rebase", fails=True)


def test_a_removed_file_is_let_go_or_carried_until_it_comes_back(fork):
    fork.edit("trl_fork/vendor/trl/old/tool.py", "1", "2")
    fork.edit(VENDORED, "one", "1")
    fork.add_patch("Fix the tool", "tool", "__import__('trl.old.tool').old.tool.NAME == 2")
    fork.release("1.1", {"trl/old/tool.py": None})
    output = fork.series("rebase", fails=True)
    assert "Upstream removed trl/old/tool.py" in output and "lost a file" in output and "Conflict" not in output
    fork.series("rebase", "--abort")
    fork.series("rebase", "--carry", "trl/old")
    assert b'path = "trl/old"\nversion = "1.0"' in fork.tracked()["trl_fork/upstream.toml"]
    fork.release("1.2")
    assert "brought back trl/old" in fork.series("rebase")
    assert b"carry" not in fork.tracked()["trl_fork/upstream.toml"]


def test_it_goes_on_after_a_kill(fork):
    started = fork.folder / "started"
    hang = f"import os, time\nif os.environ.get('HANG'):\n    open({str(started)!r}, 'w')\n    time.sleep(60)\n"
    fork.release("1.1", {"trl/__init__.py": hang})
    before = fork.tracked()
    command = [sys.executable, "-m", "scripts.series", "rebase"]
    process = subprocess.Popen(command, cwd=fork.root, env=fork.env | {"HANG": "1"}, start_new_session=True)
    while not started.exists() and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert fork.tracked() == before
    assert "now on trl 1.1" in fork.series("rebase", "--continue")
    fork.series("check")
