"""Upstream's wheels: download, cache, check and read them."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from email.message import Message
from email.parser import Parser
from pathlib import Path

from . import SeriesError
from .pin import VERSION, Release


def cache_path(version: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trl-fork"
    return Path(os.environ.get("TRL_FORK_CACHE") or default).resolve() / f"trl-{version}-py3-none-any.whl"


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def download(version: str | None, folder: Path) -> Path:
    """Download the wheel of `version`, or of the newest release, into the empty `folder`."""
    # `==` would also match the fork's own `+fork` wheels, and the user's constraints usually pin the fork
    requirement = "trl" if version is None else f"trl==={version}"
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--retries=2"]
    environment = os.environ | {"PIP_CONSTRAINT": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    result = subprocess.run(
        [*command, "--dest", str(folder), requirement], env=environment, capture_output=True, text=True
    )
    wheel = next(folder.glob("*.whl"), None)
    if result.returncode or wheel is None:
        reason = (result.stderr.strip().splitlines() or ["nothing"])[-1]
        wanted = "the newest trl release" if version is None else f"trl {version}"
        raise SeriesError(
            f"Could not download {wanted}: there is no such release, or the package index cannot be reached (pip "
            f"said: {reason}). To work offline, put the wheel at {cache_path(version or 'VERSION')}."
        )
    return wheel


def store(wheel: Path) -> Release:
    """Copy a wheel into the cache, and return the release that it holds."""
    info = metadata(wheel)
    if info["Name"] != "trl" or not VERSION.fullmatch(info["Version"]):
        raise SeriesError(f"{wheel} holds {info['Name']} {info['Version']}, which is not an upstream trl release.")
    release = Release(info["Version"], sha256(wheel))
    target = cache_path(release.version)
    # A second wheel for one version (a local build, say) must not displace the first, which some pin may need
    if target.exists() and sha256(target) != release.sha256:
        target = _rebuilt_path(release)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(f".{os.getpid()}.part")
    shutil.copyfile(wheel, partial)
    partial.replace(target)
    return release


def _rebuilt_path(release: Release) -> Path:
    path = cache_path(release.version)
    return path.parent / release.sha256 / path.name


def fetch(release: Release) -> Path:
    """Return the wheel of a pinned release, from the cache if it is there."""
    if _rebuilt_path(release).exists() and sha256(_rebuilt_path(release)) == release.sha256:
        return _rebuilt_path(release)
    path = cache_path(release.version)
    if path.exists():
        _check_hash(path, release, f"The cached wheel {path}", "Delete that file if it is damaged, or correct")
        return path
    with tempfile.TemporaryDirectory() as folder:
        wheel = download(release.version, Path(folder))
        _check_hash(wheel, release, f"The downloaded wheel of trl {release.version}", "Check your index, or correct")
        store(wheel)
    return path


def _check_hash(wheel: Path, release: Release, name: str, remedy: str) -> None:
    if (actual := sha256(wheel)) != release.sha256:
        raise SeriesError(
            f"{name} has the sha256 hash {actual}, but the pin expects {release.sha256}. {remedy} the hash in "
            "trl_fork/upstream.toml."
        )


def dist_info(wheel: Path, name: str) -> str:
    """Read a file from the wheel's `.dist-info` folder; a missing one reads as empty."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            member = next((item for item in archive.namelist() if item.endswith(f".dist-info/{name}")), None)
            return "" if member is None else archive.read(member).decode()
    except (OSError, zipfile.BadZipFile) as error:
        raise SeriesError(f"Cannot read {wheel} as a wheel: {error}") from error


def metadata(wheel: Path) -> Message:
    return Parser().parsestr(dist_info(wheel, "METADATA"))


def members(wheel: Path, path: str) -> list[str]:
    """List the files at or under `path`."""
    with zipfile.ZipFile(wheel) as archive:
        return [name for name in archive.namelist() if f"{name}/".startswith(f"{path}/") and not name.endswith("/")]


def extract(wheel: Path, path: str, folder: Path) -> None:
    names = members(wheel, path)
    if not names:
        raise SeriesError(f"{wheel.name} has no {path}. Correct trl_fork/upstream.toml.")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, names)
