"""Choose the release to move to, and say what changed in it that a merge would not show."""

import tempfile
from pathlib import Path

from . import SeriesError, wheels
from .pin import VERSION, Pin, Release, carry_entry
from .project import Project


def resolve(pin: Pin, version: str | None, wheel: Path | None) -> Release:
    if wheel is not None:
        return wheels.store(wheel)
    if version is not None:
        version = version.removeprefix("v")
        if not VERSION.fullmatch(version):
            raise SeriesError(f"{version!r} is not a version. Give one such as {pin.release.version}.")
        if version == pin.release.version:
            return pin.release
        if wheels.cache_path(version).exists():
            return wheels.store(wheels.cache_path(version))
    with tempfile.TemporaryDirectory() as folder:
        return wheels.store(wheels.download(version, Path(folder)))


def _requirements(wheel: Path) -> set[str]:
    info = wheels.metadata(wheel)
    return {*info.get_all("Requires-Dist", []), f"Python {info['Requires-Python']}"}


def next_pin(project: Project, release: Release, carry: list[str]) -> tuple[Pin, list[str]]:
    """Return the pin for `release`, and notes on what upstream changed."""
    pin = project.pin()
    old, new = wheels.fetch(pin.release), wheels.fetch(release)
    notes, carried = [], {}
    for path, source in (pin.carried | {path.rstrip("/"): pin.release for path in carry}).items():
        if wheels.members(new, path):
            notes.append(f"Upstream brought back {path}. It is no longer carried: the patches move onto their copy.")
        else:
            carried[path] = source
    before, after = _requirements(old), _requirements(new)
    if before != after:
        changes = [f"  - {line}" for line in sorted(before - after)] + [
            f"  + {line}" for line in sorted(after - before)
        ]
        notes.append("\n".join(["Upstream changed its requirements (`make venv` installs them):", *changes]))

    for path in sorted({path for patch in project.patches() for path in patch.files}):
        is_carried = any(f"{path}/".startswith(f"{folder}/") for folder in carried)
        if wheels.members(old, path) and not wheels.members(new, path) and not is_carried:
            notes.append(
                f"Upstream removed {path}, which we patch. If it moved, git follows it. Otherwise the edit is dropped. To keep it, "
                f"start again with `--carry {path}` (or its folder), which adds to the pin:\n"
                + carry_entry(path, pin.release)
            )
    return Pin(release, carried), notes
