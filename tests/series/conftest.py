"""A small made-up fork of a small made-up trl, driven through the command line."""

import hashlib
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from scripts.series.project import Project


CORE = """\
LIMIT = 10


def double(x):
    return x + x + 1


def unrelated():
    return "one"


def also_unrelated():
    return "two"


def clip(x):
    return x
"""
LICENCE = "# Copyright the authors\n#\n# Some terms\n"
FIRST = {"trl/__init__.py": LICENCE, "trl/core.py": CORE, "trl/old/tool.py": "NAME = 1\n"}
DOUBLE, CLIP, LOUD = "[Core] Fix double", "Clip to the limit, déjà vu", "Say it loudly"


class Fork:
    def __init__(self, folder):
        self.folder, self.root, self.index = folder, folder / "fork", folder / "index"
        self.vendor = self.root / "trl_fork/vendor"
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(("PIP_", "GIT_"))}
        self.env |= {"TRL_FORK_CACHE": str(folder / "cache"), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.index)}
        self.env |= {
            "PIP_CONFIG_FILE": os.devnull,
            "GIT_CONFIG_GLOBAL": os.devnull,
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        for role in ("AUTHOR", "COMMITTER"):
            self.env |= {f"GIT_{role}_NAME": "Test", f"GIT_{role}_EMAIL": "test@example.com"}

    def release(self, version, changes=None, requires="numpy"):
        self.index.mkdir(exist_ok=True)
        path, info = self.index / f"trl-{version}-py3-none-any.whl", f"trl-{version}.dist-info"
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in (FIRST | (changes or {})).items():
                if text is not None:
                    archive.writestr(name, text)
            archive.writestr(
                f"{info}/METADATA",
                f"Metadata-Version: 2.1\nName: trl\nVersion: {version}\nRequires-Dist: {requires}\n",
            )
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        return path

    def series(self, *args, fails=False, **env):
        command = [sys.executable, "-m", "scripts.series", *map(str, args)]
        result = subprocess.run(command, cwd=self.root, env=self.env | env, capture_output=True, text=True)
        output = result.stdout + result.stderr
        assert bool(result.returncode) == fails and "scripts/series/__main__" not in output, output
        return output

    def git(self, *args, cwd=None):
        return subprocess.run(
            ["git", *args], cwd=cwd or self.vendor, env=self.env, check=True, capture_output=True, text=True
        ).stdout

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def add_patch(self, subject, name, assertion, *trailers):
        test = f"from trl import core\n\n\ndef test_{name}():\n    assert {assertion}\n"
        self.write(f"trl_fork/vendor/tests/test_{name}.py", test)
        trailers = (
            [*trailers] if any(line.startswith("Forwarded") for line in trailers) else [*trailers, "Forwarded: no"]
        )
        self.git("add", "--all")
        self.git("commit", "--message", f"{subject}\n\nWhy it matters.\n\n" + "\n".join(trailers))
        self.series("export")

    def add_offer(self):
        self.git("checkout", "-b", "outbox/loud", "base")
        self.edit("trl_fork/vendor/trl/core.py", '"two"', '"TWO"')
        self.add_patch(LOUD, "loud", 'core.also_unrelated() == "TWO"')
        self.git("checkout", "series")
        self.series("export")

    def tracked(self):
        folders = ("patches", "tests", "trl_fork/trl")
        paths = [
            self.root / "trl_fork/upstream.toml",
            *(
                path
                for name in folders
                for path in (self.root / name).rglob("*")
                if path.is_file() and path.suffix != ".pyc"
            ),
        ]
        return {str(path.relative_to(self.root)): path.read_bytes() for path in paths}


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    fork = Fork(tmp_path_factory.mktemp("template"))
    shutil.copytree(Project().root / "scripts/series", fork.root / "scripts/series")
    fork.write("scripts/__init__.py", "")
    digest = hashlib.sha256(fork.release("1.0").read_bytes()).hexdigest()
    header = Project().pin_path.read_text().splitlines()[0]
    fork.write("trl_fork/upstream.toml", f'{header}\nversion = "1.0"\nsha256 = "{digest}"\n')
    tests = f"cd trl_fork/vendor && {sys.executable} -B -m pytest -p no:cacheprovider tests $(wildcard $(CURDIR)/tests/guards)"
    fork.write("Makefile", f"test:\n\t{tests}\n")
    fork.git("init", cwd=fork.root)
    fork.series("apply")
    fork.edit("trl_fork/vendor/trl/core.py", "x + x + 1", "x + x")
    fork.add_patch(DOUBLE, "double", "core.double(2) == 4", "Bug: https://example.com/1")
    fork.write("trl_fork/trl/fork/bounds.py", "def smaller(a, b):\n    return min(a, b)\n")
    hook = "    from .fork.bounds import smaller\n\n    return smaller(x, LIMIT)\n"
    fork.edit("trl_fork/vendor/trl/core.py", "    return x\n", hook)
    fork.add_patch(CLIP, "clip", "core.clip(core.double(3)) == 6 and core.clip(99) == 10", "Forwarded: not-needed")
    return fork.folder


@pytest.fixture
def fork(template, tmp_path):
    shutil.copytree(template, tmp_path / "work", symlinks=True)
    return Fork(tmp_path / "work")
