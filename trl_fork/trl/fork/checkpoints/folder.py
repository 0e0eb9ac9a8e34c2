"""
An output folder's checkpoints: which of them are whole, and which the last run wrote.

`last_run.json` names the run that last trained into the folder, and each checkpoint's `run.json` the run that wrote it.
"""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .saving import CARD, MODEL_FILES, files_of


logger = logging.getLogger(__name__)

RUN_FILE = "run.json"
_LAST_RUN = "last_run.json"
_LATEST_OF_PPO = "latest_checkpoint.txt"  # which PPO wrote before there was a `last_run.json`
INCOMPLETE = "checkpoint-is-incomplete.txt"  # as transformers names it


def read_json(path: Path) -> dict[str, Any]:
    """Return nothing if the file is missing or cut short."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.unlink(missing_ok=True)  # a mounted bucket may neither rename a file nor write over one
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def is_whole(checkpoint: Path) -> bool:
    """Whether a checkpoint was written to its end. Stock trl does not mark one, but writes the state last."""
    return bool(read_json(checkpoint / "trainer_state.json")) and not (checkpoint / INCOMPLETE).exists()


def delete(checkpoint: Path) -> None:
    (checkpoint / "trainer_state.json").unlink(missing_ok=True)  # so that no half of it passes for whole
    shutil.rmtree(checkpoint, ignore_errors=True)


def run_of(checkpoint: Path) -> str | None:
    return read_json(checkpoint / RUN_FILE).get("run")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


@dataclass
class OutputFolder:
    root: Path

    def checkpoints(self) -> list[Path]:
        found = [path for path in self.root.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
        return sorted(found, key=step_of)

    def is_used(self) -> bool:
        return bool(self.last_run() or self.checkpoints() or files_of(self.root, (*MODEL_FILES, CARD)))

    def last_run(self) -> dict[str, Any]:
        return read_json(self.root / _LAST_RUN)

    def note_run(self, run: str, resumed_from: Path | None, launch: str | None) -> None:
        """Record that `run` now trains into the folder. `launch` is the command's, which outlives a restart."""
        if resumed_from is not None:
            is_here = resumed_from.resolve().parent == self.root.resolve()
            resumed_from = Path(resumed_from.name) if is_here else resumed_from.resolve()
        record = {"version": 2, "run": run, "resumed_from": resumed_from and str(resumed_from), "launch": launch}
        write_json(self.root / _LAST_RUN, record)

    def _of_last_run(self) -> list[Path]:
        """The checkpoints that the last run could go on from, oldest first."""
        checkpoints = self.checkpoints()
        if record := self.last_run():
            start = [self.root / record["resumed_from"]] if record["resumed_from"] else []
            return start + [path for path in checkpoints if run_of(path) == record["run"]]
        if (self.root / _LATEST_OF_PPO).exists():
            name = (self.root / _LATEST_OF_PPO).read_text(encoding="utf-8").strip()
            return [path for path in checkpoints if path.name == name] or checkpoints
        return checkpoints

    def latest(self, warns: bool = False) -> Path | None:
        """The last whole checkpoint of the last run."""
        own = self._of_last_run()
        for path in reversed(own):
            if is_whole(path):
                others = [other for other in self.checkpoints()[-1:] if other not in own]
                if others and warns:
                    logger.warning(f"{others[0]} was left by an earlier run, so the last run's {path.name} is taken.")
                return path
            if warns:
                logger.warning(f"{path} was not written to its end, so it is passed over.")
        return None


def find_checkpoint(given: str | Path | bool, output_dir: str, warns: bool = True) -> str:
    """`given` is a checkpoint, a folder of them, or `True` for `output_dir`."""
    folder = OutputFolder(Path(output_dir if isinstance(given, bool) else given))
    checkpoints = folder.checkpoints()
    if given is not True and not checkpoints and is_whole(folder.root):
        return str(folder.root)
    if (latest := folder.latest(warns)) is not None:
        return str(latest)
    if others := list(filter(is_whole, checkpoints)):
        raise ValueError(
            f"The last run in {folder.root} left no checkpoint, and {others[-1].name} is from an earlier run. To resume "
            f"that one, give {others[-1]} as `resume_from_checkpoint`. To start anew, leave the option out."
        )
    raise ValueError(
        f"No valid checkpoint found in {folder.root}: there is no checkpoint, or none that was written to its end. Give "
        "another folder, or leave out `resume_from_checkpoint` to start anew."
    )


def may_have_other_draw(model: str) -> bool:
    """Whether a local model may come from a release that sampled and held out rows by their position."""
    folder = Path(model)
    is_marked = (
        read_json(folder / _LAST_RUN).get("version", 0) >= 2 or read_json(folder / RUN_FILE).get("version", 0) >= 3
    )
    return folder.is_dir() and not is_marked


def copy_draw_mark(source: Path, target: Path) -> None:
    """For a model that is made from `source` without training."""
    if source.is_dir() and not may_have_other_draw(str(source)):
        OutputFolder(target).note_run("merge", None, None)
