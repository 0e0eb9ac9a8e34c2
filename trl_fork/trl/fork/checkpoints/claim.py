"""One rule for an output folder: what a run did not write, it neither replaces nor deletes."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from transformers import TrainingArguments

from .folder import OutputFolder, delete, find_checkpoint, is_whole, read_json, run_of, step_of
from .launch import is_restart, launch_name
from .saving import CARD, MODEL_FILES, files_of


DEFAULT_FOLDER = "trainer_output"
_LOGS = ("generations", "completions")


class FolderInUse(ValueError):
    """The output folder has the work of another run."""


def start_of(asked: str | Path | bool | None, folder: OutputFolder, warns: bool = True) -> Path | None:
    """Return the checkpoint that a run goes on from. `asked` is its `resume_from_checkpoint`."""
    if _was_restarted_in(folder) and (own := folder.latest()):
        return own
    return Path(find_checkpoint(asked, str(folder.root), warns)) if asked else None


def _was_restarted_in(folder: OutputFolder) -> bool:
    return is_restart() and folder.last_run().get("launch") == launch_name()


def _are_one(first: str | None, second: str | None) -> bool:
    """Each `train()` of a run has a name of its own, after a plus sign."""
    return (first or "").partition("+")[0] == (second or "").partition("+")[0]


@dataclass
class Claim:
    """
    A run's hold on its output folder.

    Args:
        inputs (`list[Path]`):
            The models and the files that the run reads.
        start (`Path`, *optional*):
            The checkpoint that it resumes.
        run (`str`, *optional*):
            Its name, if it has written to the folder before.
    """

    args: TrainingArguments
    inputs: list[Path]
    start: Path | None = None
    run: str | None = None
    _lock: FileLock | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.folder = OutputFolder(Path(self.args.output_dir))
        self.overwrites = getattr(self.args, "overwrite_output_dir", False)
        last = self.folder.last_run().get("run")
        starts_here = self.start is not None and self.start.resolve().parent == self.folder.root.resolve()
        if self.start is not None and (starts_here or _are_one(run_of(self.start), last)):
            self.run = run_of(self.start)
        elif _was_restarted_in(self.folder):
            self.run = last
        self.goes_on = starts_here or (self.run is not None and _are_one(self.run, last))

    def is_own(self, checkpoint: Path) -> bool:
        """Those of releases that named no run count as the run's own if it resumes one of them."""
        return self.goes_on and (_are_one(run_of(checkpoint), self.run) or not is_whole(checkpoint))

    def is_input(self, path: Path) -> bool:
        return any(item.resolve().is_relative_to(path.resolve()) for item in self.inputs)

    def _refuse(self, earlier: list[Path]) -> None:
        if earlier and not self.overwrites:
            names = ", ".join(path.name for path in earlier[:3]) + (" and more" if earlier[3:] else "")
            raise FolderInUse(
                f"The output folder {self.folder.root} already holds {names}, which this run did not write. Give another "
                "`output_dir`, go on with the earlier run with `resume_from_checkpoint`, or replace it with "
                "`overwrite_output_dir`."
            )

    def check(self) -> None:
        root = self.folder.root
        if self.goes_on:
            return
        if root.resolve() in (path.resolve() for path in self.inputs):
            raise FolderInUse(
                f"{root} holds a model that this run reads, and would be written over. Give another `output_dir`."
            )
        self._refuse([*files_of(root, (*MODEL_FILES, CARD)), *self.folder.checkpoints()])

    def lock(self) -> None:
        """The system frees the lock when its process ends, however that happens."""
        self.folder.root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder.root / ".lock", thread_local=False, fallback_to_soft=False)
        try:
            with suppress(NotImplementedError):  # some mounted buckets have no locks
                lock.acquire(timeout=0)
        except Timeout:
            raise FolderInUse(
                f"Another run is training into {self.folder.root}. Give another `output_dir`. If the two were meant to be "
                "one run, launch them with --nnodes and --node_rank on several nodes, or with `use_cpu` without a GPU."
            ) from None
        self._lock = lock

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release(force=True)

    def clear(self, last_step: int) -> None:
        """Delete what `overwrite_output_dir` gives up. The earlier model stays until the new one is whole."""
        first = read_json(self.start / "trainer_state.json")["global_step"] if self.start else 0
        others = [path for path in self.folder.checkpoints() if not self.is_own(path)]
        in_the_way = [path for path in others if first < step_of(path) <= last_step]
        self._refuse(in_the_way)
        if read := list(filter(self.is_input, in_the_way)):
            raise FolderInUse(
                f"This run reads {read[0]}, and may write a checkpoint of that name. Give another `output_dir`."
            )
        for path in in_the_way if self.goes_on else others:
            if not self.is_input(path):
                delete(path)
        for path in (self.folder.root / name for name in _LOGS if self.overwrites and not self.goes_on):
            for file in () if self.is_input(path) else files_of(path, ("*-step-*.jsonl", "completions_*.parquet")):
                file.unlink()


def _numbered(base: str) -> Iterable[str]:
    return itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))


def chosen_folder(output_dir: str, asked: str | Path | bool | None, base: str = DEFAULT_FOLDER) -> str:
    """If the user has named no output folder, return that of the run that is resumed, or else a fresh one."""
    if not re.fullmatch(rf"{re.escape(base)}(-\d+)?", str(output_dir)):
        return output_dir
    used = list(itertools.takewhile(lambda name: OutputFolder(Path(name)).is_used(), _numbered(base)))
    for name in reversed(used):
        root = Path(name).resolve()
        is_named = isinstance(asked, str | Path) and Path(asked).resolve().is_relative_to(root)
        if asked is True or is_named or _was_restarted_in(OutputFolder(root)):
            return name
    return next(itertools.islice(_numbered(base), len(used), None))
