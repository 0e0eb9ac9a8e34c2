import shutil

import pytest

from tests.series.conftest import CLIP, DOUBLE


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
    assert fork.tracked() == before and (fork.vendor / "trl/fork/bounds.py").exists()
    assert fork.git("log", "--format=%s").splitlines() == [CLIP, DOUBLE, "trl 1.0"]
    fork.series("check")


def test_plain_git_am_applies_the_series(fork):
    fork.git("clone", "--branch", "base", str(fork.vendor), "plain", cwd=fork.folder)
    names = (fork.root / "patches/series").read_text().split()
    fork.git("am", "-k", *(str(fork.root / "patches" / name) for name in names), cwd=fork.folder / "plain")
    for name in ("trl/core.py", "tests/test_clip.py"):
        assert (fork.folder / "plain" / name).read_text() == (fork.vendor / name).read_text()


def test_status(fork):
    status = fork.series("status")
    assert f"2  {CLIP}\n      files      trl/core.py\n      size       +3 -1\n" in status
    assert "test       tests/test_clip.py\n      forwarded  not-needed" in status


def test_dropping_a_patch_renames_no_other(fork):
    fork.git("rebase", "--onto", "base", "HEAD^")
    fork.series("export")
    assert {path.name for path in (fork.root / "patches").iterdir()} == {"series", "clip-to-the-limit-d-j-vu.patch"}


def test_an_offer_is_kept_and_not_applied(fork):
    fork.add_offer()
    before = fork.tracked()
    fork.series("apply")
    fork.series("export")
    assert fork.tracked() == before and "patches/outbox/say-it-loudly.patch" in before
    assert "TWO" not in (fork.root / CORE).read_text()
    fork.series("check")


def test_numbered_patches_with_their_first_trailers_still_open(fork):
    for number, name in enumerate((fork.root / "patches/series").read_text().split(), 1):
        fork.edit(f"patches/{name}", "Forwarded:", "Test: tests/test_it.py\nAdds: tests/test_it.py\nForwarded:")
        (fork.root / "patches" / name).rename(fork.root / f"patches/{number:04}-{name}")
    (fork.root / "patches/series").unlink()
    fork.series("apply")
    fork.series("export")
    assert "2 patches agree" in fork.series("check")


WORK = {
    "uncommitted": lambda fork: fork.edit(CORE, "one", "1"),
    "notes.txt": lambda fork: fork.write("trl_fork/vendor/notes.txt", "mine"),
    "unexported commits": lambda fork: (fork.edit(CORE, "one", "1"), fork.git("commit", "-am", "Mine")),
    "stash": lambda fork: (fork.edit(CORE, "one", "1"), fork.git("stash")),
    "middle of a rebase": lambda fork: fork.git(
        "-c", "sequence.editor=sed -i.bak 1s/pick/edit/", "rebase", "-i", "base"
    ),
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
    fork.edit("patches/core-fix-double.patch", "Why it matters", "Why")
    assert "changed since `apply`" in fork.series("export", fails=True)
    assert "stale" in fork.series("check", fails=True)


@pytest.mark.parametrize(
    "message, cause",
    [
        ("Subject\n\nA\n---\nB", "would cut"),
        (f"fixup! {DOUBLE}", "autosquash"),
        ("Core: fix double", "Reword one"),
    ],
)
def test_export_refuses_a_message_that_would_not_come_back(fork, message, cause):
    before = fork.tracked()
    fork.edit(CORE, "one", "1")
    fork.git("commit", "-am", message)
    assert cause in fork.series("export", fails=True) and fork.tracked() == before


DISAGREEMENTS = {
    "both in patches/ and in patches/series": lambda fork: fork.write("patches/series", "core-fix-double.patch"),
    "uses trl/fork/": lambda fork: (
        fork.edit(CORE, "LIMIT = 10", "from .fork.bounds import smaller"),
        fork.add_patch("New", "new", "core"),
    ),
    "holds no test": lambda fork: (
        fork.edit(CORE, "one", "1"),
        fork.git("commit", "-am", "Mine"),
        fork.series("export"),
    ),
    "not the subject of an earlier patch": lambda fork: fork.add_patch("New", "new", "core", "Depends-On: Nothing"),
    "not what `export` writes": lambda fork: fork.edit(
        "patches/core-fix-double.patch", "+    return x + x\n", "+    return 2 * x\n"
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
    "core-fix-double.patch does not apply": lambda fork: fork.edit("patches/core-fix-double.patch", "x + x + 1", "y"),
    "Cannot read the pin": lambda fork: fork.write("trl_fork/upstream.toml", "version ="),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failed_apply_says_why_and_leaves_nothing(fork, cause):
    shutil.rmtree(fork.vendor)
    FAILURES[cause](fork)
    assert cause in fork.series("apply", fails=True)
    assert {path.name for path in (fork.root / "trl_fork").iterdir()} == {"trl", "upstream.toml"}
