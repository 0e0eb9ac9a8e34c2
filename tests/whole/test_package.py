"""Build the real distribution, offline, from a copy of the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement

from scripts.series import wheels
from scripts.series.project import Project


PROJECT = Project()


def build(source, kind, **environment):
    command = [sys.executable, "-m", "build", "--no-isolation", f"--{kind}"]
    subprocess.run(command, cwd=source, env=os.environ | environment, check=True, capture_output=True)
    (result,) = (source / "dist").glob("*.whl" if kind == "wheel" else "*.tar.gz")
    return result


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout") / "fork"
    ignored = shutil.ignore_patterns(".*", "vendor", "build", "dist", "out", "*venv*", "__pycache__")
    shutil.copytree(PROJECT.root, folder, ignore=ignored)
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    stale = folder / "trl_fork/build/setuptools/lib/trl/deleted.py"
    stale.parent.mkdir(parents=True)
    stale.touch()
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    return build(source, "wheel")


def test_it_differs_from_the_release_by_the_series_and_the_carried_paths(wheel):
    pin = PROJECT.pin()
    ours, release = contents(wheel), contents(wheels.fetch(pin.release))
    carried = {name for path, old in pin.carried.items() for name in wheels.members(wheels.fetch(old), path)}
    own = {path.relative_to(PROJECT.package.parents[1]).as_posix(): path for path in PROJECT.modules()}
    patched = {name for patch in PROJECT.patches() for name in patch.files if name.startswith("trl/")}
    assert {name for name in ours | release if ours.get(name) != release.get(name)} == patched | carried | set(own)
    assert all(ours[name] == path.read_bytes() for name, path in own.items())


def test_it_has_upstreams_metadata_and_the_series_hash(wheel):
    upstream = wheels.fetch(PROJECT.pin().release)
    ours, theirs = wheels.metadata(wheel), wheels.metadata(upstream)
    assert ours["Version"] == f"{theirs['Version']}+fork.h{PROJECT.digest(with_modules=True)[:10]}"
    assert ours["Requires-Python"] == theirs["Requires-Python"] and "NOTICE" in ours.get_all("License-File")
    assert set(ours.get_all("Provides-Extra")) == {*theirs.get_all("Provides-Extra"), "video", "generation-metrics"}
    assert set(map(Requirement, theirs.get_all("Requires-Dist"))) < set(
        map(Requirement, ours.get_all("Requires-Dist"))
    )
    assert wheels.dist_info(wheel, "entry_points.txt") == wheels.dist_info(upstream, "entry_points.txt")


def test_the_sdist_builds_the_same_wheel_without_git_or_an_index(source, wheel, tmp_path):
    shutil.unpack_archive(build(source, "sdist"), tmp_path)
    (unpacked,) = tmp_path.iterdir()
    rebuilt = build(unpacked, "wheel", PATH="", PIP_NO_INDEX="1", TRL_FORK_CACHE=str(tmp_path / "empty"))
    assert rebuilt.name == wheel.name and contents(rebuilt) == contents(wheel)


def test_the_suite_refuses_a_stock_trl(tmp_path):
    wheels.extract(wheels.fetch(PROJECT.pin().release), "trl", tmp_path)
    command = [sys.executable, "-m", "pytest", "--collect-only", "tests/series"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=PROJECT.root, env=environment, capture_output=True, text=True)
    assert result.returncode and "is a stock trl" in result.stderr


def test_the_series_replaces_few_of_upstreams_lines():
    """A replaced line conflicts more often than an inserted one. A fix may go upstream, but a hook stays."""
    patches = [patch for patch in PROJECT.patches() if not patch.subject.startswith("[PPO]")]
    hooks = [patch for patch in patches if patch.message.values("Forwarded") == ["not-needed"]]
    assert 0 < sum(len(patch.lines("-", "trl/")) for patch in hooks) < 80
    assert sum(len(patch.lines("-", "trl/")) for patch in patches) < 200


def test_the_floors_that_are_tested_are_those_that_are_declared(wheel):
    declared = {
        (item.name, str(item.specifier)) for item in map(Requirement, wheels.metadata(wheel).get_all("Requires-Dist"))
    }
    floors = [line.split("==") for line in (PROJECT.root / "requirements-floors.txt").read_text().splitlines()[1:]]
    assert floors and {(name, f">={version.removesuffix('.0')}") for name, version in floors} <= declared
