"""What a training script knows of the `trl` command that launched it."""

import os
import shlex
import sys
from pathlib import Path


COMMAND = "TRL_LAUNCHER_COMMAND"
# A file that belongs to one launch. A script that a signal stops writes the signal's number into it.
LAUNCH_FILE = "TRL_LAUNCHER_FILE"


def is_restart() -> bool:
    """Whether torchrun has started this script again, after a crash."""
    return LAUNCH_FILE in os.environ and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def resuming_command(checkpoint: Path) -> str:
    words = shlex.split(os.environ[COMMAND]) if COMMAND in os.environ else list(sys.orig_argv)
    if "--resume_from_checkpoint" in words:
        place = words.index("--resume_from_checkpoint")
        has_value = place + 1 < len(words) and not words[place + 1].startswith("--")
        del words[place : place + 1 + has_value]
    return shlex.join([*words, "--resume_from_checkpoint", str(checkpoint)])


def how_to_resume(checkpoint: Path) -> str:
    if COMMAND in os.environ:
        return f"To resume:\n{resuming_command(checkpoint)}"
    return f"To resume, pass resume_from_checkpoint={str(checkpoint)!r}."
