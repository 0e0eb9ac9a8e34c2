"""Find the checkpoint that a run is to be resumed from."""

import json
import logging
from pathlib import Path


logger = logging.getLogger(__name__)


def _is_whole(folder: Path) -> bool:
    """The trainer writes its state last."""
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    return not (folder / "checkpoint-is-incomplete.txt").exists()


def checkpoints_in(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def find_checkpoint(given: str | Path | bool, output_dir: str, warns: bool = True) -> str:
    """`given` is a checkpoint, a folder of them, or `True` for `output_dir`."""
    folder = Path(output_dir if isinstance(given, bool) else given)
    for path in reversed(checkpoints_in(folder) or ([] if given is True else [folder])):
        if _is_whole(path):
            return str(path)
        if path != folder and warns:
            logger.warning(f"{path} was not written to its end, so it is passed over.")
    raise ValueError(
        f"No valid checkpoint found in {folder}: there is none, or none that was written to its end. Give another "
        "folder, or leave out `resume_from_checkpoint` to start anew."
    )
