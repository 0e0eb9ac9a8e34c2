import pytest

from tests.series.conftest import DOUBLE, LICENCE


CORE = "trl_fork/vendor/trl/core.py"


def test_verify_proves_a_sound_series(fork):
    fork.add_offer()
    fork.edit(CORE, "def unrelated():", "def unrelated(loud=False):")
    fork.add_patch("Add an option", "option", "core.unrelated(loud=True)")
    assert fork.series("verify").count("proved      ") == 4


def test_verify_takes_an_added_option_from_the_subject(fork):
    fork.edit(CORE, "def unrelated():", "def unrelated(**options):")
    fork.add_patch("Add loud to unrelated", "option", "core.unrelated(loud=True)")
    assert fork.series("verify", "3").startswith("proved")


def test_verify_counts_a_crash_that_the_message_quotes(fork):
    fork.edit(CORE, 'return "one"', "return range(1)")
    fork.add_patch("Return a range\n\nIt raised: has no attribute 'stop'", "crash", "core.unrelated().stop == 1")
    assert fork.series("verify", "3").startswith("proved")


@pytest.mark.parametrize(
    "new, assertion, cause",
    [
        ('return "1"', "core.unrelated()", "upstream has made the patch unnecessary"),
        ('return "1"', "core.unrelated() == '1' and core.double(2) == 4", "fails with the patch"),
        ('return "1"', "__import__('pytest').skip()", "skipped"),
        ('return "1"', "core.unrelated() == '1' or core.unrelated(loud=True)", "missing name"),
    ],
)
def test_verify_finds_an_unproved_patch(fork, new, assertion, cause):
    fork.edit(CORE, 'return "one"', new)
    fork.add_patch("Doubtful", "doubtful", assertion)
    assert cause in fork.series("verify", "doubtful", fails=True)


@pytest.fixture
def clone(fork):
    fork.git("clone", "--branch", "base", str(fork.vendor), "clone", cwd=fork.folder)
    return fork.folder / "clone"


def test_submit_makes_a_branch_and_leaves_the_checkout_alone(fork, clone):
    (clone / "notes.txt").write_text("mine")
    fork.write("trl_fork/vendor/trl/more.py", "def more():\n    return 1\n")
    fork.add_patch("Add more", "more", "core", f"Depends-On: {DOUBLE}")
    fork.series("submit", "3", "--into", clone)
    (folder,) = (fork.root / "submit").iterdir()
    assert len(list(folder.glob("*.patch"))) == 2 and DOUBLE in (folder / "PR.md").read_text()
    assert fork.git("log", "--format=%s", folder.name, cwd=clone).splitlines() == ["Add more", DOUBLE, "trl 1.0"]
    assert "Depends-On" not in fork.git("log", folder.name, cwd=clone)
    assert fork.git("show", f"{folder.name}:trl/more.py", cwd=clone).startswith(LICENCE + "\n\ndef more")
    assert fork.git("show", f"{folder.name}:tests/test_double.py", cwd=clone).count(LICENCE) == 1
    assert fork.git("status", "--short", cwd=clone) == "?? notes.txt\n"
    assert "already has the branch" in fork.series("submit", "3", "--into", clone, fails=True)


def test_submit_into_another_users_clone(fork, clone):
    output = fork.series("submit", "1", "--into", clone, fails=True, GIT_TEST_ASSUME_DIFFERENT_OWNER="1")
    assert "belongs to another user" in output and "safe.directory" in output


def test_submit_into_a_clone_that_has_moved_on(fork, clone):
    (clone / "trl/core.py").write_text("")
    fork.git("commit", "-am", "Rewrite", cwd=clone)
    assert "`git am` of 1-" in fork.series("submit", "double", "--into", clone, fails=True)
    assert (
        "double" not in fork.git("branch", cwd=clone)
        and len(fork.git("worktree", "list", cwd=clone).splitlines()) == 1
    )


@pytest.mark.parametrize(
    "new, trailers, cause", [('return "1"', ["Forwarded: not-needed"], "not-needed"), ("print(1)", [], "T201")]
)
def test_submit_refuses(fork, new, trailers, cause):
    fork.edit(CORE, 'return "one"', new)
    fork.add_patch("Ours", "ours", "core", *trailers)
    assert cause in fork.series("submit", "3", fails=True) and not (fork.root / "submit").exists()


def test_submit_lints_only_what_a_patch_changes_and_follows_trls_ways(fork, clone):
    with (clone / "trl/core.py").open("a") as file:
        file.write("print( 'theirs' )\n")
    (clone / "tests").mkdir()
    (clone / "tests/test_core.py").write_text("import os\n\n\ndef test_theirs():\n    assert os\n")
    (clone / ".github").mkdir()
    (clone / ".github/PULL_REQUEST_TEMPLATE.md").write_text("# What?\n\nSay it.\n\n## Checks\n\n- [ ] Tested\n")
    fork.git("add", "--all", cwd=clone)
    fork.git("commit", "-m", "Move on", cwd=clone)
    fork.series("submit", "1", "--into", clone)

    (folder,) = (fork.root / "submit").iterdir()
    assert (folder / "PR.md").read_text().endswith("Fixes https://example.com/1\n\n## Checks\n\n- [ ] Tested\n")
    assert fork.git("diff", "--name-only", "HEAD", folder.name, cwd=clone).split() == [
        "tests/test_core.py",
        "trl/core.py",
    ]
    tests = fork.git("show", f"{folder.name}:tests/test_core.py", cwd=clone)
    assert tests.index("from trl import core") < tests.index("def test_theirs") < tests.index("def test_double")


def test_submit_with_no_patch_tries_all(fork):
    fork.add_offer()
    assert "All 2 patches" in fork.series("submit")
    fork.edit(CORE, 'return "one"', "return  1")
    fork.add_patch("Untidy", "untidy", "core")
    assert "untidy.patch" in fork.series("submit", fails=True) and not (fork.root / "submit").exists()
