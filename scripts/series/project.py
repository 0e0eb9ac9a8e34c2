"""Where things are in a checkout of the fork."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from . import SeriesError
from .git import Repo
from .patch import Patch
from .pin import Pin


COMMAND = "python -m scripts.series"


@dataclass(frozen=True)
class Project:
    root: Path = Path(__file__).resolve().parents[2]

    @property
    def pin_path(self) -> Path:
        return self.root / "trl_fork/upstream.toml"

    @property
    def patch_dir(self) -> Path:
        return self.root / "patches"

    @property
    def vendor(self) -> Repo:
        return Repo(self.root / "trl_fork/vendor")

    def pin(self) -> Pin:
        return Pin.read(self.pin_path)

    def patch_paths(self) -> list[Path]:
        return sorted(self.patch_dir.glob("*.patch"))

    def patches(self) -> list[Patch]:
        return [Patch.read(path) for path in self.patch_paths()]

    def digest(self) -> str:
        """A hash of everything that the package is built from."""
        digest = hashlib.sha256(self.pin().dump().encode())
        for path in self.patch_paths():
            digest.update(path.read_bytes())
        return digest.hexdigest()

    def source(self, added: str) -> Path:
        """The tracked file behind an `Adds:` trailer."""
        parts = PurePosixPath(added).parts
        if len(parts) < 2 or parts[0] not in ("trl", "tests") or ".." in parts:
            raise SeriesError(f"`Adds: {added}` must name one file under trl/ or tests/.")
        return self.root / ("trl_fork" if parts[0] == "trl" else "") / added

    def modules(self) -> list[str]:
        """The files that we wrote whole, by their path in the package."""
        folder = self.root / "trl_fork"
        paths = (path for path in (folder / "trl").rglob("[!.]*") if path.is_file())
        return sorted(path.relative_to(folder).as_posix() for path in paths if "__pycache__" not in path.parts)

    @contextmanager
    def replacing(self, target: Path) -> Iterator[Path]:
        """Yield an empty folder that takes the place of `target` if the block succeeds."""
        scratch = Path(tempfile.mkdtemp(prefix=".tmp-", dir=self.root / "trl_fork"))
        old = scratch / f"old-{target.name}"
        try:
            (scratch / "new").mkdir()
            yield scratch / "new"
            if target.exists():
                target.rename(old)
            (scratch / "new").rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
            shutil.rmtree(scratch)

    def recover(self) -> None:
        """Put back what a process that was killed between the two renames of `replacing` had moved away."""
        for target in (self.patch_dir, self.vendor.path):
            for old in self.root.glob(f"trl_fork/.tmp-*/old-{target.name}"):
                if not target.exists():
                    old.rename(target)
                    shutil.rmtree(old.parent)
