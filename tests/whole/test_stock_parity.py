"""Where stock trl is right, the fork gives its numbers: with no flag, under a budget, and after resuming."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from datasets import Dataset
from transformers import Qwen2VLImageProcessor

import trl
from scripts.series import wheels
from scripts.series.project import Project
from tests.support.tiny_checkpoints import assistant, checkpoint, image, path_with, user
from tests.support.trainers import build


NO_PLACEHOLDERS = {"generation_kwargs": {"suppress_tokens": list(range(256, 264))}}


def spread(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def rows_for(name, kind):
    start = "<s>" * (kind == "rendered")
    rows = [{"prompt": f"{start}Why {'x' * n}?", "chosen": " Yes" + "!" * n, "rejected": " No."} for n in range(8)]
    if kind in ("chat", "images"):
        rows = [{key: (user if key == "prompt" else assistant)(text) for key, text in row.items()} for row in rows]
    if kind == "images":
        rows = [row | {"images": [image(56 + 28 * (n % 3), 56, n)]} for n, row in enumerate(rows)]
    pairs = Dataset.from_list(rows)
    answers = pairs.rename_column("chosen", "completion").remove_columns("rejected")
    others = {"sft": answers, "kto": answers.add_column("label", [True, False] * 4)}
    return answers.remove_columns("completion") if name in ("grpo", "rloo") else others.get(name, pairs)


def trainer_for(name, kind, **options):
    rows = rows_for(name, kind)
    evals = {"a": rows.select([0, 1]), "b": rows.select([2, 3])}  # one batch each, since stock averages batches
    options |= {"max_steps": 3, "learning_rate": 1e-2, "optim": "sgd", "eval_strategy": "steps", "eval_steps": 3}
    options |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 2}
    if name in ("grpo", "rloo"):
        options |= NO_PLACEHOLDERS | {"reward_funcs": spread, "steps_per_generation": 2, "beta": 0.1}
        options["per_device_eval_batch_size"] = 4
    model = checkpoint("qwen2_vl" if kind in ("chat", "images") and name != "reward" else "llama")
    return build(name, rows, model, eval_dataset=evals, **options)


def outcome(trainer, **kwargs):
    """What a run logged at each step, and how many images it preprocessed."""
    original = Qwen2VLImageProcessor._preprocess
    with mock.patch.object(Qwen2VLImageProcessor, "_preprocess", autospec=True, side_effect=original) as calls:
        trainer.train(**kwargs)
    logs = {}
    for entry in trainer.state.log_history:
        for key, value in entry.items():
            if not any(word in key for word in ("time", "second", "flos")):
                logs[f"{key} at {entry['step']}"] = value
    logs.pop("rewards/accuracies at 1", None)  # the policy is its reference, so rounding decides
    return {"logs": logs, "images": sum(len(call.args[1]) for call in calls.call_args_list)}


def kinds_of(name):
    return ["plain", "rendered", "chat"] + ["images"] * (name != "reward")


def of_the_release(name, folder):
    project = Project()
    wheels.extract(wheels.fetch(project.pin().release), "trl", folder)
    environment = os.environ | {"PYTHONPATH": path_with(folder)}
    command = [sys.executable, "-m", __name__, name, folder / "runs.json"]
    subprocess.run(command, cwd=project.root, env=environment, check=True)
    origin, runs = json.loads((folder / "runs.json").read_text())
    assert origin.startswith(str(folder))
    return runs


def differences(ours, theirs):
    close = {key: pytest.approx(value, rel=2e-3, abs=2e-4, nan_ok=True) for key, value in theirs["logs"].items()}
    found = [
        f"{key} is {ours['logs'].get(key)}, not {close[key]}" for key in close if ours["logs"].get(key) != close[key]
    ]
    if ours["images"] > theirs["images"]:
        found.append(f"{ours['images']} images are preprocessed, not {theirs['images']}")
    return found[:3]


@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "reward", "grpo", "rloo"])
def test_every_logged_number_equals_the_releases(name, tmp_path):
    found = []
    for kind, stock in of_the_release(name, tmp_path).items():
        assert len({stock["logs"][f"grad_norm at {step}"] for step in (1, 2, 3)}) == 3
        quiet = {"check_dataset_labels": False}  # the check reads images of its own
        first = trainer_for(name, kind, save_strategy="steps", save_steps=1, **quiet)
        runs = {"no flag": outcome(first)}
        runs["a budget"] = outcome(trainer_for(name, kind, max_tokens_per_pass=96, **quiet))
        start = Path(first.args.output_dir, "checkpoint-1")
        runs["resumed"] = outcome(trainer_for(name, kind, **quiet), resume_from_checkpoint=str(start))
        found += [f"{kind}, {how}: {text}" for how, run in runs.items() for text in differences(run, stock)]
    assert not found, "\n".join(found)


if __name__ == "__main__":
    name, path = sys.argv[1:]
    runs = {kind: outcome(trainer_for(name, kind)) for kind in kinds_of(name)}
    Path(path).write_text(json.dumps([trl.__file__, runs]))
