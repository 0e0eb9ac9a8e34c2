"""No secret and no row of the user's leaves the machine, and no secret is written or printed."""

import json
import os
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
from datasets import Dataset
from huggingface_hub import HfApi
from peft import LoraConfig

from tests.support.tiny_checkpoints import checkpoint
from tests.support.trainers import build


SECRET, ADDRESS = "hf_sEcReT0123456789", "ann@mail.example"
ROWS = [{"prompt": f"Write to {ADDRESS} {n}", "completion": " Done.", "mail": ADDRESS} for n in range(4)]


@pytest.fixture
def uploads(monkeypatch):
    """What reaches the Hub's commits, by its path in the repository."""
    files = {}

    def upload(api, **kwargs):
        options = {name: kwargs.get(name) for name in ("allow_patterns", "ignore_patterns")}
        for item in api._prepare_upload_folder_additions(
            kwargs["folder_path"], kwargs.get("path_in_repo", ""), **options
        ):
            files[item.path_in_repo] = Path(item.path_or_fileobj).read_bytes()
        assert kwargs["token"] == SECRET
        (done := Future()).set_result(None)
        return done

    monkeypatch.setattr(HfApi, "create_repo", lambda *args, **kwargs: SimpleNamespace(repo_id="me/model"))
    monkeypatch.setattr(HfApi, "_validate_yaml", lambda *args, **kwargs: None)
    monkeypatch.setattr(HfApi, "upload_folder", upload)
    return files


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint"])
@pytest.mark.parametrize("name", ["sft", "grpo", "ppo"])
def test_only_the_model_is_uploaded(tmp_path, uploads, name, strategy):
    for file in (".env", "train.jsonl", "notes.json"):
        (tmp_path / file).write_text(ADDRESS)
    (tmp_path / "runs/a").mkdir(parents=True)
    (tmp_path / "runs/a/events.out.tfevents.1").write_text("log")
    options = {
        "push_to_hub": True,
        "hub_token": SECRET,
        "hub_strategy": strategy,
        "model_init_kwargs": {"token": SECRET},
    }
    options |= {"output_dir": str(tmp_path), "max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    options |= {
        "sft": {"predict_with_generate": True, "generation_kwargs": {"max_new_tokens": 2}, "eval_strategy": "steps"},
        "grpo": {"log_completions": True},
        "ppo": {},
    }[name]
    trainer = build(name, ROWS, eval_dataset=Dataset.from_list(ROWS), peft_config=LoraConfig(), **options)
    trainer.train()
    trainer.push_to_hub()

    model = {"adapter_config.json", "adapter_model.safetensors", "generation_config.json", "README.md"}
    model |= {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "runs/a/events.out.tfevents.1"}
    assert {path for path in uploads if not path.startswith("last-checkpoint/")} == model
    assert ("last-checkpoint/optimizer.pt" in uploads) == (strategy == "checkpoint")
    assert not any(ADDRESS.encode() in content or "incomplete" in path for path, content in uploads.items())
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


FAILING = """
calls = []
def reward(completions, **kwargs):
    calls.append(1)
    return [0.0, 1 / (len(calls) == 1)]
"""


@pytest.mark.parametrize("launcher", [[], ["--num_processes", "1"]])
def test_a_command_that_fails_prints_and_writes_no_secret(tmp_path, launcher):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (tmp_path / "rewards.py").write_text(FAILING)
    words = ["grpo", "--model_name_or_path", checkpoint(), "--dataset_name", "rows.jsonl", "--output_dir", "out"]
    words += ["--reward_funcs", "rewards.py:reward", "--max_completion_length", "2", "--num_generations", "2"]
    words += ["--per_device_train_batch_size", "2", f"--hub_token={SECRET}", "--report_to", "none", *launcher]
    words += ["--model_init_kwargs", json.dumps({"token": SECRET})]
    command = [sys.executable, "-c", "import sys, trl.cli; sys.exit(trl.cli.main())", *words]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "--resume_from_checkpoint out/checkpoint-1" in result.stderr, result.stderr[-3000:]
    assert SECRET not in result.stdout + result.stderr
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_trainer_reports_to_nobody(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    sent = []
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **kwargs: sent.append(kwargs))
    build("sft", ROWS, max_steps=1).train()
    assert not sent
