"""With no new option set, the fork gives the numbers of the unpatched release."""

import json
import os
import subprocess
import sys

import pytest
from datasets import Dataset

import trl
from scripts.series import wheels
from scripts.series.project import Project

from ..tiny_checkpoints import arguments, assistant, checkpoint, image, user


def train_everything():
    plain = [{"prompt": f"Question {'x' * n}?", "chosen": " Yes" + "!" * n, "rejected": " No."} for n in range(6)]
    chat = [{key: (user if key == "prompt" else assistant)(text) for key, text in row.items()} for row in plain]
    pictured = [row | {"images": [image(56 + 28 * (n % 3), 56, n)]} for n, row in enumerate(chat)]
    logs = {}
    for name, rows, model_type in [
        ("plain", plain, "llama"),
        ("chat", chat, "qwen2_vl"),
        ("images", pictured, "qwen2_vl"),
    ]:
        pairs = Dataset.from_list(rows)
        answers = pairs.rename_column("chosen", "completion").remove_columns("rejected")
        for task, dataset in [("DPO", pairs), ("SFT", answers)]:
            options = arguments(max_steps=4, per_device_train_batch_size=2, learning_rate=1e-3)
            args = getattr(trl, f"{task}Config")(**options)
            trainer = getattr(trl, f"{task}Trainer")(checkpoint(model_type), args=args, train_dataset=dataset)
            trainer.train()
            logs[f"{task} {name}"] = trainer.state.log_history[:4]
    return logs


def test_losses_and_metrics_equal_the_release(tmp_path):
    project = Project()
    wheels.extract(wheels.fetch(project.pin().release), "trl", tmp_path)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    subprocess.run(
        [sys.executable, "-m", __name__, tmp_path / "logs.json"], cwd=project.root, env=environment, check=True
    )
    origin, stock = json.loads((tmp_path / "logs.json").read_text())
    assert origin.startswith(str(tmp_path))
    for name, steps in train_everything().items():
        assert len({step["loss"] for step in steps}) == 4
        for ours, theirs in zip(steps, stock[name], strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4), name


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        json.dump([trl.__file__, train_everything()], file)
