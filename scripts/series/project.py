"""Where things are in a checkout of the fork."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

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
    def package(self) -> Path:
        """Our own package, which is laid over the patched release as `trl/fork`."""
        return self.root / "trl_fork/trl/fork"

    @property
    def vendor(self) -> Repo:
        return Repo(self.root / "trl_fork/vendor")

    def pin(self) -> Pin:
        return Pin.read(self.pin_path)

    def patches(self) -> list[Patch]:
        """The patches that are applied, in their order."""
        order = self.patch_dir / "series"
        present = sorted(path.name for path in self.patch_dir.glob("*.patch"))
        names = order.read_text(encoding="utf-8").split() if order.exists() else present
        if odd := sorted(set(names) ^ set(present)):
            raise SeriesError(f"{odd[0]} must be both in patches/ and in patches/series, or in neither.")
        return [Patch.read(self.patch_dir / name) for name in names]

    def offers(self) -> list[Patch]:
        """The patches that wait for upstream, and are not applied."""
        return [Patch.read(path) for path in sorted(self.patch_dir.glob("outbox/*.patch"))]

    def modules(self) -> list[Path]:
        return sorted(self.package.rglob("*.py"))

    def digest(self, with_modules: bool = False) -> str:
        """A hash of the pin and the patches. With our modules, it covers all that the package is built from."""
        paths = [patch.path for patch in (*self.patches(), *self.offers())]
        digest = hashlib.sha256(self.pin().dump().encode())
        for path in paths + (self.modules() if with_modules else []):
            digest.update(path.relative_to(self.root).as_posix().encode())
            digest.update(path.read_bytes())
        return digest.hexdigest()

    @contextmanager
    def replacing(self, target: Path) -> Iterator[Path]:
        """Yield an empty folder that takes the place of `target` if the block succeeds."""
        with tempfile.TemporaryDirectory(prefix=".tmp-", dir=self.root / "trl_fork") as scratch:
            new = Path(scratch, "new")
            new.mkdir()
            yield new
            shutil.rmtree(target, ignore_errors=True)
            new.rename(target)
