"""Under a budget a frozen vision tower runs once for each image, and a fixed reference once for each row."""

import json
from collections import Counter

import psutil
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from tests.support.tiny_checkpoints import assistant, checkpoint, image, load, logged, user
from tests.support.tiny_families import family_checkpoint
from tests.support.trainers import build, trained_weights
from trl.cli import main
from trl.fork.data.media.options import vision_tower


PAIRS = [
    {"prompt": user("What is it?"), "chosen": assistant("A door."), "rejected": assistant(f"A cat {number}.")}
    | {"images": [image(56, 56 + 28 * (number % 2), number)]}
    for number in range(4)
]
OPTIONS = {"max_steps": -1, "num_train_epochs": 3, "per_device_train_batch_size": 2, "optim": "sgd"}
OPTIONS |= {"learning_rate": 0.1, "gradient_checkpointing": True}


def path_of(name):
    return checkpoint(name) if name == "qwen2_vl" else family_checkpoint(name)


def count_positions(model, counts):
    """The positions that a tower's first norm sees."""
    norm = next(module for module in vision_tower(model).modules() if "Norm" in type(module).__name__)
    norm.register_forward_pre_hook(lambda _, args: counts.update(tower=args[0].shape[:-1].numel()))


def run(model="qwen2_vl", name="dpo", rows=PAIRS, lora=True, prepare=None, **options):
    torch.manual_seed(0)
    adapter = LoraConfig(target_modules="all-linear") if lora else None
    options = OPTIONS | {"freeze_vision_tower": True, "peft_config": adapter} | options
    trainer, counts = build(name, rows, path_of(model), **options), Counter()
    for own in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        count_positions(own, counts)
        own.get_input_embeddings().register_forward_pre_hook(lambda *_: counts.update([torch.is_grad_enabled()]))
    if prepare:
        prepare(trainer)
    return trained_weights(trainer), counts, trainer


@pytest.mark.parametrize(
    "model, lora", [("qwen2_vl", True), ("qwen2_vl", False), ("qwen3_vl", True), ("smolvlm", True), ("gemma3", True)]
)
def test_three_epochs_run_each_image_once_and_train_the_same(model, lora):
    expected, plain, _ = run(model, lora=lora)
    weights, counts, _ = run(model, lora=lora, max_tokens_per_pass=2000)
    torch.testing.assert_close(weights, expected, atol=2e-5, rtol=1e-3)
    assert counts["tower"] * 3 * 2 * 2 == plain["tower"]  # epochs, answers, and the policy beside the reference


@pytest.mark.parametrize("lora", [True, False])
def test_the_reference_scores_only_in_the_first_epoch_and_the_first_evaluation(lora):
    options = {"lora": lora, "eval_dataset": Dataset.from_list(PAIRS[:2]), "eval_strategy": "epoch"}
    _, one, _ = run(**options, max_tokens_per_pass=2000, num_train_epochs=1)
    _, three, trainer = run(**options, max_tokens_per_pass=2000)
    assert three[False] <= one[False] + 2  # the policy, in two more evaluations
    _, _, plain = run(**options)
    for key in ("loss", "eval_loss", "eval_rewards/margins"):
        assert logged(trainer, key) == pytest.approx(logged(plain, key), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"freeze_vision_tower": False},
        {"freeze_vision_tower": False, "lora": False},
        {"lora": False, "sync_ref_model": True, "ref_model_sync_steps": 1},
    ],
)
def test_what_changes_is_not_kept(options):
    torch.testing.assert_close(run(max_tokens_per_pass=2000, **options)[0], run(**options)[0], atol=2e-5, rtol=1e-3)


def test_a_tower_with_dropout_runs_each_time():
    def with_dropout(trainer):
        vision_tower(trainer.model).blocks[0].attn.attention_dropout = 0.1

    _, kept, _ = run(max_tokens_per_pass=2000)
    _, counts, _ = run(max_tokens_per_pass=2000, prepare=with_dropout)
    assert counts["tower"] >= 3 * kept["tower"]


def test_past_the_bound_images_are_computed_again(monkeypatch):
    expected, kept, _ = run(max_tokens_per_pass=2000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: type("Memory", (), {"available": 8000}))
    weights, counts, _ = run(max_tokens_per_pass=2000)
    torch.testing.assert_close(weights, expected, atol=2e-5, rtol=1e-3)
    assert counts["tower"] > kept["tower"]


def test_auto_gives_a_tower_that_trains_smaller_passes():
    frozen, trained = (
        run(max_tokens_per_pass="auto", num_train_epochs=1, freeze_vision_tower=freezes)[2]._trl_passes.budget.training
        for freezes in (True, False)
    )
    assert trained < 0.95 * frozen


@pytest.mark.parametrize("is_equal", [True, False])
def test_a_baseline_shares_only_an_equal_tower(tmp_path, monkeypatch, is_equal):
    monkeypatch.chdir(tmp_path)
    image().save("door.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"image": "door.png", "question": "What?", "answer": "A door."}))
    model, processor = load("qwen2_vl")
    vision_tower(model).merger.ln_q.weight.data *= 1 if is_equal else 2
    model.save_pretrained("other")
    processor.save_pretrained("other")
    block, calls = type(vision_tower(model).blocks[0]), []
    monkeypatch.setattr(block, "forward", lambda *a, run=block.forward, **k: calls.append(1) or run(*a, **k))
    flags = ["--dataset_name", "rows.jsonl", "--output_dir", "out", "--generation_kwargs", '{"max_new_tokens": 2}']
    assert main(["evaluate", "--model_name_or_path", checkpoint("qwen2_vl"), "--baseline", "other", *flags]) == 0
    assert len(calls) == len(vision_tower(model).blocks) * (1 if is_equal else 2)
    assert (json.loads((tmp_path / "out/metrics.json").read_text())["difference"]["loss"]["value"] == 0) == is_equal
