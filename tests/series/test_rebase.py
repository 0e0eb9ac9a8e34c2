import os
import signal
import subprocess
import sys
import time

from .conftest import CLIP, CORE, DOUBLE


def results(output):
    return {
        line[17:].partition(" (")[0]: line[:17].strip()
        for line in output.splitlines()
        if line[17:].startswith((CLIP, DOUBLE))
    }


def test_to_the_newest_release_and_back(fork):
    before = fork.tracked()
    fork.release("1.1", {"trl/core.py": CORE.replace("def unrelated", "def renamed")}, requires="numpy>=2")
    assert "2 of 2 patches move unaided" in fork.series("rebase", "--dry-run") and fork.tracked() == before
    output = fork.series("rebase")
    assert results(output) == {DOUBLE: "merged", CLIP: "clean"} and "+ numpy>=2" in output
    assert "def renamed" in (fork.vendor / "trl/core.py").read_text()
    fork.series("check")
    assert "Nothing to do" in fork.series("rebase", "1.1")
    fork.series("rebase", "--wheel", fork.index / "trl-1.0-py3-none-any.whl", "--no-test")
    assert fork.tracked() == before


def test_an_unknown_version(fork):
    assert "Could not download trl 9.9: there is no such release" in fork.series("rebase", "9.9", fails=True)
    assert "No rebase is in progress" in fork.series("rebase", "--continue", fails=True)


def test_a_conflict_is_resolved_once(fork):
    before = fork.tracked()
    fork.release("1.1", {"trl/core.py": CORE.replace("x + x + 1", "2 * x + 1")})
    assert results(fork.series("rebase", "--dry-run")) == {DOUBLE: "conflicted", CLIP: "clean"}
    output = fork.series("rebase", fails=True)
    assert DOUBLE in output and "trl_fork/rebase/trl/core.py" in output and "rebase --continue" in output
    assert "Conflict" in fork.series("rebase", "--continue", fails=True)  # the markers are still there
    assert "in progress" in fork.series("rebase", "1.1", fails=True)
    fork.series("rebase", "--abort")
    assert fork.tracked() == before

    fork.series("rebase", fails=True)
    fork.write("trl_fork/rebase/trl/core.py", CORE.replace("x + x + 1", "2 * x"))
    output = fork.series("rebase", "--continue")
    assert results(output) == {DOUBLE: "conflicted", CLIP: "clean"}
    assert "--    return x + x + 1" in output and "+-    return 2 * x + 1" in output  # the difference of the patches
    resolved = fork.tracked()
    fork.series("check")

    for name, content in before.items():
        (fork.root / name).write_bytes(content)
    fork.series("apply")
    fork.series("rebase", "--no-test")
    assert fork.tracked() == resolved


def test_a_clean_merge_into_an_undefined_name(fork):
    before = fork.tracked()
    fork.release("1.1", {"trl/core.py": CORE.replace("LIMIT", "MAXIMUM")})
    assert "trl/core.py: undefined name `LIMIT`" in fork.series("rebase", "--no-test", fails=True)
    assert fork.tracked() == before
    fork.edit("trl_fork/rebase/trl/core.py", "LIMIT", "MAXIMUM")
    fork.edit("trl_fork/rebase/trl/bounds.py", "min(a, b)", "min(b, a)")
    fork.git("commit", "--all", "--fixup", "HEAD", cwd=fork.root / "trl_fork/rebase")
    fork.series("rebase", "--continue")
    assert "min(b, a)" in (fork.root / "trl_fork/trl/bounds.py").read_text()
    fork.series("check")


def test_a_dry_run_reports_undefined_names_unless_their_file_conflicts(fork):
    renamed = CORE.replace("LIMIT", "MAXIMUM")
    fork.release("1.1", {"trl/core.py": renamed})
    fork.release("1.2", {"trl/core.py": renamed.replace("x + x + 1", "2 * x + 1")})
    assert "undefined name `LIMIT`" in fork.series("rebase", "1.1", "--dry-run")
    assert "undefined name" not in fork.series("rebase", "1.2", "--dry-run")


def test_a_clean_merge_into_failing_tests(fork):
    before = fork.tracked()
    fork.release("1.1", {"trl/core.py": CORE.replace("10", "11")})
    assert "test_clip" in fork.series("rebase", fails=True) and fork.tracked() == before


def test_a_change_to_a_function_that_we_stand_in_for_stops_it_once(fork):
    fork.write("trl_fork/trl/ours.py", "ONE = 'one'\n")
    fork.add_patch("Stand in", "ours", "True", "Adds: trl/ours.py", "Stands-In: trl/core.py:unrelated trl/ours.py")
    fork.release("1.1", {"trl/core.py": CORE.replace('"two"', '"2"').replace('"one"', "'one'  # a comment")})
    fork.series("rebase", "--no-test")
    before = fork.tracked()
    fork.release("1.2", {"trl/core.py": CORE.replace('"one"', '"uno"')})
    assert "Upstream changed `unrelated`" in fork.series("rebase", "--dry-run")
    output = fork.series("rebase", "--no-test", fails=True)
    assert "`unrelated` in trl/core.py. trl/ours.py runs in its place" in output
    assert "-    return 'one'\n+    return 'uno'" in output and fork.tracked() == before
    assert "now on trl 1.2" in fork.series("rebase", "--continue")


def test_a_stand_in_for_nothing_is_refused(fork):
    fork.add_patch("Stand in", "ours", "True", "Stands-In: trl/core.py:gone trl/bounds.py")
    assert "trl/core.py:gone trl/bounds.py` names a function" in fork.series("check", fails=True)


def test_a_patch_that_upstream_took_leaves_its_test_as_a_guard(fork):
    fork.release("1.1", {"trl/core.py": CORE.replace("x + x + 1", "x + x")})
    assert results(fork.series("rebase"))[DOUBLE] == "already upstream"
    (patch,) = (fork.root / "patches").iterdir()
    assert "Depends-On" not in patch.read_text()
    fork.series("check")
    fork.release("1.2")  # the bug is back
    assert "guard_test_double.py" in fork.series("rebase", fails=True)


def test_a_removed_file_is_carried_until_it_comes_back(fork):
    fork.edit("trl_fork/vendor/trl/old/tool.py", "1", "2")
    fork.add_patch("Fix the tool", "tool", "__import__('trl.old.tool').old.tool.NAME == 2")
    fork.release("1.1", {"trl/old/tool.py": None})
    assert "Upstream removed trl/old/tool.py" in fork.series("rebase", fails=True)
    fork.series("rebase", "--abort")
    fork.series("rebase", "--carry", "trl/old")
    assert b'path = "trl/old"\nversion = "1.0"' in fork.tracked()["trl_fork/upstream.toml"]
    fork.release("1.2")
    assert "brought back trl/old" in fork.series("rebase")
    assert b"carry" not in fork.tracked()["trl_fork/upstream.toml"]


def test_a_kill_changes_no_tracked_file(fork):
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
