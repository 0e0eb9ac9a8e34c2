"""Distillation and GKD read rows as the other trainers do."""

import json

import pytest
from datasets import Dataset

import trl
from tests.support.tiny_checkpoints import EOS, arguments, chat_prompt, checkpoint, load
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.scripts import distillation


ROW = {"system": "Be brief.", "question": "Why?", "answer": "So."}
PROMPT = f"<|im_start|>system\nBe brief.{EOS}\n{chat_prompt('Why?')}"


def test_the_command_distills_on_a_file(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text(json.dumps(ROW))
    seen, generate = [], trl.DistillationTrainer._generate_single_turn
    monkeypatch.setattr(
        trl.DistillationTrainer,
        "_generate_single_turn",
        lambda self, ids, *more: seen.extend(ids) or generate(self, ids, *more),
    )
    flags = (
        f"--model_name_or_path {checkpoint()} --teacher_model_name_or_path {checkpoint()} --output_dir {tmp_path}/out"
    )
    flags += (
        f" --dataset_name {tmp_path}/a.jsonl --max_steps 1 --per_device_train_batch_size 1 --max_completion_length 2"
    )
    distillation.main(
        *distillation.make_parser().parse_args_and_config(f"{flags} --bf16 false --report_to none".split())
    )
    assert load()[1].batch_decode(seen) == [PROMPT]


def gkd(row):
    rows, tokenizer = Dataset.from_list([row]), load()[1]
    return GKDTrainer(
        checkpoint(), checkpoint(), GKDConfig(**arguments()), train_dataset=rows, processing_class=tokenizer
    )


def test_gkd():
    batch = next(iter(gkd(ROW).get_train_dataloader()))
    assert load()[1].decode(batch["input_ids"][0]) == f"{PROMPT}So.{EOS}\n"
    with pytest.raises(ValueError, match="Row 0 .*`tools`, which this trainer would leave out"):
        gkd(ROW | {"tools": '[{"name": "add"}]'})
