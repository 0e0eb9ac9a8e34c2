"""What a training script knows of the `trl` command that launched it."""

import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path


COMMAND = "TRL_LAUNCHER_COMMAND"
# A file that belongs to one launch. A script that a signal stops writes the signal's number into it.
LAUNCH_FILE = "TRL_LAUNCHER_FILE"
_SECRET_FLAGS = ("--hub_token", "--hub-token", "--push_to_hub_token", "--token")


def launch_name() -> str | None:
    """What a command has in common with its restarts."""
    job = os.environ.get("SLURM_JOB_ID")
    return os.environ.get(LAUNCH_FILE) and (f"job {job}" if job else os.environ[LAUNCH_FILE])


def is_restart() -> bool:
    """Whether torchrun has started this command again after a crash, or SLURM after a requeue."""
    counts = (os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return LAUNCH_FILE in os.environ and any(count != "0" for count in counts)


def _is_secret_flag(word: str) -> bool:
    return len(word) > len("--tok") and any(flag.startswith(word) for flag in _SECRET_FLAGS)  # it may be cut short


def _without_secrets(words: list[str]) -> list[str]:
    from trl.trainer.base_config import without_secrets

    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    result = []
    for before, word in zip(["", *words], words, strict=False):
        if _is_secret_flag(word) or _is_secret_flag(before):
            continue
        with suppress(ValueError):
            value = json.loads(word)
            word = word if without_secrets(value) == value else json.dumps(without_secrets(value))
        result.append(without_secrets(word))
    return result


def resuming_command(checkpoint: Path) -> str:
    """It leaves out any token, for which `HF_TOKEN` can stand in."""
    words = _without_secrets(shlex.split(os.environ[COMMAND]) if COMMAND in os.environ else sys.orig_argv)
    if "--resume_from_checkpoint" in words:
        place = words.index("--resume_from_checkpoint")
        has_value = place + 1 < len(words) and not words[place + 1].startswith("--")
        del words[place : place + 1 + has_value]
    return shlex.join([*words, "--resume_from_checkpoint", str(checkpoint)])


def how_to_resume(checkpoint: Path) -> str:
    if COMMAND in os.environ:
        return f"To resume:\n{resuming_command(checkpoint)}"
    return f"To resume, pass resume_from_checkpoint={str(checkpoint)!r}."
