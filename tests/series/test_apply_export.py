import shutil
import subprocess
import sys

import pytest

from .conftest import CLIP, DOUBLE


CORE = "trl_fork/vendor/trl/core.py"


def test_a_round_trip_is_byte_identical_whatever_git_is_told(fork):
    before = fork.tracked()
    hostile = (
        "[diff]\nnoprefix=true\ncontext=9\n[format]\nsignoff=true\nnumbered=true\n[core]\nautocrlf=true\nabbrev=5\n"
    )
    fork.write("home/.gitconfig", hostile)
    fork.write("home/.config/git/ignore", "*.py\n")
    fork.write("home/.config/git/attributes", "*.py binary\n")
    env = {
        "HOME": str(fork.root / "home"),
        "GIT_CONFIG_GLOBAL": str(fork.root / "home/.gitconfig"),
        "GIT_DIFF_OPTS": "-u7",
    }
    shutil.rmtree(fork.vendor)
    fork.series("apply", GIT_DIR=str(fork.root / ".git"), TZ="Asia/Tokyo", **env)
    with (fork.vendor / ".git/config").open("a") as config:
        config.write(hostile.partition("[core]")[0])
    fork.series("export", **env)
    assert fork.tracked() == before and (fork.vendor / "trl/bounds.py").is_symlink()
    assert fork.git("log", "--format=%s").splitlines() == [CLIP, DOUBLE, "trl 1.0"]
    fork.series("check")


def test_plain_git_am_gives_the_whole_fork(fork):
    fork.git("clone", "--branch", "base", str(fork.vendor), "plain", cwd=fork.folder)
    fork.git("am", "-k", *map(str, sorted((fork.root / "patches").iterdir())), cwd=fork.folder / "plain")
    for name in ("trl/core.py", "trl/bounds.py", "tests/test_clip.py"):
        assert (fork.folder / "plain" / name).read_text() == (fork.vendor / name).read_text()


def test_status(fork):
    status = fork.series("status")
    assert f"0002  {CLIP}\n      files      trl/bounds.py, trl/core.py\n      size       +10 -1\n" in status
    assert "test       tests/test_clip.py\n      forwarded  no" in status


def replace_link(fork):
    (fork.vendor / "trl/bounds.py").unlink()
    fork.write("trl_fork/vendor/trl/bounds.py", "EDITED = True\n")


WORK = {
    "uncommitted": lambda fork: fork.edit(CORE, "one", "1"),
    "notes.txt": lambda fork: fork.write("trl_fork/vendor/notes.txt", "mine"),
    "unexported commits": lambda fork: (fork.edit(CORE, "one", "1"), fork.git("commit", "-am", "Mine")),
    "stash": lambda fork: (fork.edit(CORE, "one", "1"), fork.git("stash")),
    "middle of a rebase": lambda fork: fork.git(
        "-c", "sequence.editor=sed -i.bak 1s/pick/edit/", "rebase", "-i", "base"
    ),
    "edited copy": replace_link,
}


@pytest.mark.parametrize("cause", WORK)
def test_apply_does_not_discard_work(fork, cause):
    WORK[cause](fork)
    assert cause in fork.series("apply", fails=True)
    if cause not in ("stash", "unexported commits"):
        assert cause in fork.series("export", fails=True) and cause in fork.series("check", fails=True)
    fork.series("apply", "--force")
    fork.series("check")


def test_export_from_a_stale_tree_would_revert_a_pull(fork):
    next((fork.root / "patches").glob("0002*")).unlink()
    assert "changed since `apply`" in fork.series("export", fails=True)
    assert "stale" in fork.series("check", fails=True)


@pytest.mark.parametrize(
    "message, cause",
    [
        ("Subject\n\nA\n---\nB", "would cut"),
        (f"fixup! {DOUBLE}", "autosquash"),
        ("S\n\nAdds: trl/no.py", "does not exist"),
    ],
)
def test_export_refuses_a_message_that_would_not_come_back(fork, message, cause):
    before = fork.tracked()
    fork.edit(CORE, "one", "1")
    fork.git("commit", "-am", message)
    assert cause in fork.series("export", fails=True) and fork.tracked() == before


DISAGREEMENTS = {
    "bounds.py differs": lambda fork: fork.edit("trl_fork/trl/bounds.py", "min", "max"),
    "test_clip.py is missing": lambda fork: (fork.root / "tests/test_clip.py").unlink(),
    "belongs to no patch": lambda fork: fork.write("trl_fork/trl/orphan.py", ""),
    "not a link": lambda fork: (fork.vendor / "trl/bounds.py").unlink(),
    "holds no test": lambda fork: (
        fork.edit(CORE, "one", "1"),
        fork.git("commit", "-am", "Mine"),
        fork.series("export"),
    ),
    "not the subject of an earlier patch": lambda fork: fork.add_patch("New", "new", "core", "Depends-On: Nothing"),
    "not what `export` writes": lambda fork: fork.edit(
        "patches/0001-Core-Fix-double.patch", "+    return x + x\n", "+    return 2 * x\n"
    ),
}


@pytest.mark.parametrize("cause", DISAGREEMENTS)
def test_check_names_the_cause(fork, cause):
    DISAGREEMENTS[cause](fork)
    assert cause in fork.series("check", fails=True)


FAILURES = {
    "but the pin expects": lambda fork: fork.write("../cache/trl-1.0-py3-none-any.whl", "damaged"),
    "Could not download trl 1.0": lambda fork: [shutil.rmtree(fork.folder / name) for name in ("cache", "index")],
    "git was not found": lambda fork: fork.env.update(PATH=""),
    "0001-Core-Fix-double.patch does not apply": lambda fork: fork.edit(
        "patches/0001-Core-Fix-double.patch", "x + x + 1", "y"
    ),
    "Cannot read the pin": lambda fork: fork.write("trl_fork/upstream.toml", "version ="),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failed_apply_says_why_and_leaves_nothing(fork, cause):
    shutil.rmtree(fork.vendor)
    FAILURES[cause](fork)
    assert cause in fork.series("apply", fails=True)
    assert {path.name for path in (fork.root / "trl_fork").iterdir()} == {"trl", "upstream.toml"}


KILLED_EXPORT = """
import os, pathlib
from scripts.series import vendor
from scripts.series.project import Project

rename = pathlib.Path.rename
pathlib.Path.rename = lambda self, target: os._exit(9) if self.name == "new" else rename(self, target)
vendor.export(Project())
"""


@pytest.mark.parametrize("verb", ["export", "apply", "check"])
def test_the_next_command_recovers_from_an_export_killed_between_its_renames(fork, verb):
    before = fork.tracked()
    assert subprocess.run([sys.executable, "-c", KILLED_EXPORT], cwd=fork.root, env=fork.env).returncode == 9
    assert not (fork.root / "patches").exists()
    fork.series(verb)
    assert fork.tracked() == before and not list(fork.root.glob("trl_fork/.tmp-*"))
