"""
An output folder's checkpoints: which of them the last run wrote, and how one is added whole or not at all.

`last_run.json` names the run that last trained into the folder, and each checkpoint's `run.json` the run that wrote it.
"""

import json
import logging
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any


logger = logging.getLogger(__name__)

RUN_FILE = "run.json"
_LAST_RUN = "last_run.json"
_LATEST_OF_PPO = "latest_checkpoint.txt"  # which PPO wrote before there was a `last_run.json`
_STAGE = "tmp-checkpoints"


def read_json(path: Path) -> dict[str, Any]:
    """Return nothing if the file is missing or cut short."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def write_json(path: Path, value: dict[str, Any]) -> None:
    partial = path.with_suffix(".part")
    partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)


def _is_whole(checkpoint: Path) -> bool:
    """
    Whether a checkpoint was written to its end.

    A checkpoint that was written in place, as stock trl does, gets its state last.
    """
    is_marked = (checkpoint / "checkpoint-is-incomplete.txt").exists()
    return bool(read_json(checkpoint / "trainer_state.json")) and not is_marked


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


@dataclass
class OutputFolder:
    root: Path

    @property
    def stage(self) -> Path:
        """The folder in which a checkpoint is written, until it is whole."""
        return self.root / _STAGE

    def checkpoints(self) -> list[Path]:
        found = [path for path in self.root.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
        return sorted(found, key=_step_of)

    def last_run(self) -> dict[str, Any]:
        return read_json(self.root / _LAST_RUN)

    def claim(self, run: str, resumed_from: Path | None, launch: str | None) -> None:
        """Record that `run` now trains into the folder. `launch` is the command's, which outlives a restart."""
        if resumed_from is not None:
            is_here = resumed_from.resolve().parent == self.root.resolve()
            resumed_from = Path(resumed_from.name) if is_here else resumed_from.resolve()
        record = {"version": 1, "run": run, "resumed_from": resumed_from and str(resumed_from), "launch": launch}
        write_json(self.root / _LAST_RUN, record)

    def _of_last_run(self) -> list[Path]:
        """The checkpoints that the last run could go on from, oldest first."""
        checkpoints = self.checkpoints()
        if record := self.last_run():
            start = [self.root / record["resumed_from"]] if record["resumed_from"] else []
            return start + [path for path in checkpoints if read_json(path / RUN_FILE).get("run") == record["run"]]
        if (self.root / _LATEST_OF_PPO).exists():
            name = (self.root / _LATEST_OF_PPO).read_text(encoding="utf-8").strip()
            return [path for path in checkpoints if path.name == name] or checkpoints
        return checkpoints

    def latest(self, warns: bool = False) -> Path | None:
        """The last whole checkpoint of the last run."""
        own = self._of_last_run()
        for path in reversed(own):
            if _is_whole(path):
                others = [other for other in self.checkpoints()[-1:] if other not in own]
                if others and warns:
                    logger.warning(f"{others[0]} was left by an earlier run, so the last run's {path.name} is taken.")
                return path
            if warns:
                logger.warning(f"{path} was not written to its end, so it is passed over.")
        return None

    def clear_stage(self) -> None:
        shutil.rmtree(self.stage, ignore_errors=True)

    def publish(self, name: str, since: float) -> None:
        """
        Move the checkpoint `name` from the stage into its place.

        Some trainers put files of their own into that place first. Those that were written `since` then are kept.
        """
        staged, final = self.stage / name, self.root / name
        if final.exists():
            for path in list(final.iterdir()):
                if path.stat().st_mtime >= since and not (staged / path.name).exists():
                    path.rename(staged / path.name)
            final.rename(self.stage / "replaced")
        staged.rename(final)
        self.clear_stage()

    def rotate(self, limit: int | None, keep: Collection[Path]) -> None:
        """Delete all but `limit` checkpoints: first those of earlier runs, then the oldest, and never one to `keep`."""
        checkpoints, own = self.checkpoints(), self._of_last_run()
        others = sorted((path for path in checkpoints if path not in own), key=lambda path: path.stat().st_mtime_ns)
        kept = {path.resolve() for path in keep}
        spare = [path for path in dict.fromkeys([*others, *own]) if path in checkpoints and path.resolve() not in kept]
        for path in spare[: max(len(checkpoints) - limit, 0)] if limit and limit > 0 else ():
            self.stage.mkdir(exist_ok=True)
            path.rename(self.stage / path.name)  # so that no half of it is ever left under its name
        self.clear_stage()


def find_checkpoint(given: str | Path | bool, output_dir: str, warns: bool = True) -> str:
    """`given` is a checkpoint, a folder of them, or `True` for `output_dir`."""
    folder = OutputFolder(Path(output_dir if isinstance(given, bool) else given))
    checkpoints = folder.checkpoints()
    if given is not True and not checkpoints and _is_whole(folder.root):
        return str(folder.root)
    if (latest := folder.latest(warns)) is not None:
        return str(latest)
    if others := list(filter(_is_whole, checkpoints)):
        raise ValueError(
            f"The last run in {folder.root} left no checkpoint, and {others[-1].name} is from an earlier run. To resume "
            f"that one, give {others[-1]} as `resume_from_checkpoint`. To start anew, leave the option out."
        )
    raise ValueError(
        f"No valid checkpoint found in {folder.root}: there is no checkpoint, or none that was written to its end. Give "
        "another folder, or leave out `resume_from_checkpoint` to start anew."
    )
