"""What a run did not write, it neither replaces nor deletes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from tests.support.resumed_runs import rows_for
from tests.support.tiny_checkpoints import checkpoint
from tests.support.trainers import build
from trl import SFTConfig, SFTTrainer
from trl.cli import main


pytestmark = pytest.mark.quick

NAMES = ["sft", "dpo", "kto", "reward", "grpo", "rloo", "ppo"]


def trainer_for(folder, name="sft", model=None, steps=2, **options):
    options = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2} | options
    return build(
        name, rows_for("grpo" if name == "ppo" else name), model, output_dir=str(folder), max_steps=steps, **options
    )


def finished(folder, **options):
    trainer = trainer_for(folder, **options)
    trainer.train()
    trainer.save_model()
    return trainer


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


@pytest.mark.parametrize("name", NAMES)
def test_a_second_run_stops_before_its_first_step(tmp_path, name):
    finished(tmp_path, name=name)
    before, second = contents(tmp_path), trainer_for(tmp_path, name, save_total_limit=1)
    with pytest.raises(ValueError, match="another `output_dir`.*`resume_from_checkpoint`.*`overwrite_output_dir`"):
        second.train()
    with pytest.raises(ValueError, match="did not write"):
        second.save_model()
    assert second.state.global_step == 0 and contents(tmp_path) == before


def test_a_readme_is_earlier_work_and_other_files_are_not(tmp_path):
    (tmp_path / "README.md").write_text("My notes")
    with pytest.raises(ValueError, match="README.md"):
        trainer_for(tmp_path).train()
    (tmp_path / "README.md").rename(tmp_path / "notes.md")
    finished(tmp_path, overwrite_output_dir=True)
    assert (tmp_path / "notes.md").read_text() == "My notes"


def test_overwriting_leaves_nothing_of_the_earlier_run(tmp_path):
    finished(tmp_path, steps=3)
    finished(tmp_path, steps=1, overwrite_output_dir=True, peft_config=LoraConfig())
    assert steps_in(tmp_path) == [1] and not (tmp_path / "model.safetensors").exists()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).peft_config


@pytest.mark.parametrize("as_object", [False, True])
def test_the_model_that_a_run_reads_is_never_replaced(tmp_path, as_object):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(folder) if as_object else str(folder)
    with pytest.raises(ValueError, match="a model that this run reads"):
        trainer_for(folder, model=model, overwrite_output_dir=True).train()


def test_the_checkpoint_under_a_lora_is_spared(tmp_path):
    finished(tmp_path, steps=3)
    base, options = tmp_path / "checkpoint-3", {"overwrite_output_dir": True, "save_total_limit": 1}
    before = contents(base)
    with pytest.raises(ValueError, match="may write a checkpoint of that name"):
        trainer_for(tmp_path, model=str(base), steps=3, peft_config=LoraConfig(), **options).train()
    trainer_for(tmp_path, model=str(base), peft_config=LoraConfig(), **options).train()
    assert steps_in(tmp_path) == [2, 3] and contents(base) == before


def test_what_needs_no_option(tmp_path):
    trainer = finished(tmp_path, save_total_limit=1)
    trainer.train()
    trainer.train()
    trainer.save_model()
    assert steps_in(tmp_path) == [2]
    before, quiet = contents(tmp_path), trainer_for(tmp_path, save_strategy="no")
    quiet.train()
    assert contents(tmp_path) == before
    quiet.save_model(str(tmp_path))
    assert contents(tmp_path) != before
    for steps in (3, 4):
        trainer_for(tmp_path, steps=steps, save_total_limit=1).train(True)
        assert steps_in(tmp_path) == [steps]


@pytest.mark.parametrize("has_config", [True, False])
def test_with_no_folder_each_run_takes_a_fresh_one(tmp_path, monkeypatch, has_config):
    monkeypatch.chdir(tmp_path)
    args = SFTConfig(max_steps=1, report_to="none", bf16=False) if has_config else None
    model = shutil.copytree(checkpoint(), tmp_path / "tiny")

    def run(**kwargs):
        trainer = SFTTrainer(str(model), args, train_dataset=Dataset.from_list([{"text": "Hi"}]))
        trainer.train(**kwargs)
        return trainer.args.output_dir

    first = "trainer_output" if has_config else "tiny-SFT"
    assert [run(), run(), run(resume_from_checkpoint=True)] == [first, f"{first}-2", f"{first}-2"]


HOLDER = """
import sys, time
from filelock import FileLock
lock = FileLock(sys.argv[1]); lock.acquire(); print(flush=True); time.sleep(600)
"""


def test_two_live_runs_are_refused_until_one_is_killed(tmp_path):
    class Second(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            with pytest.raises(ValueError, match="Another run is training"):
                trainer_for(tmp_path / "a", overwrite_output_dir=True).train()

    assert trainer_for(tmp_path / "a", steps=1, callbacks=[Second()]).train().global_step == 1
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path / ".lock"], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(ValueError, match="Another run is training"):
            trainer_for(tmp_path).train()
        holder.kill()
    assert trainer_for(tmp_path).train().global_step == 2


def test_a_command_stops_before_it_launches(tmp_path, monkeypatch):
    finished(tmp_path / "out")
    monkeypatch.setattr(subprocess, "run", pytest.fail)
    words = ["sft", "--model_name_or_path", checkpoint(), "--dataset_name", "a.jsonl", "--save_strategy", "no"]
    with pytest.raises(SystemExit, match="overwrite_output_dir"):
        main([*words, "--output_dir", str(tmp_path / "out")])


def test_a_folder_in_which_nothing_can_be_renamed(tmp_path, monkeypatch):
    rename = os.rename

    def refuse(source, target, **kwargs):
        if Path(source).parent != Path(target).parent or Path(source).is_dir():
            raise OSError(38, "Function not implemented")
        rename(source, target, **kwargs)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refuse)
    finished(tmp_path, steps=3, save_total_limit=2)
    assert steps_in(tmp_path) == [2, 3] and AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_files_that_a_subclass_adds_stay(tmp_path):
    class Adding(SFTTrainer):
        def _save_checkpoint(self, model, trial):
            path = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}", "rollout_state.json")
            path.parent.mkdir(exist_ok=True)
            path.write_text("{}")
            os.utime(path, (0, 0))
            super()._save_checkpoint(model, trial)

    trainer_for(tmp_path, trainer_class=Adding).train()
    assert len(list(tmp_path.glob("checkpoint-*/rollout_state.json"))) == 2


class Killed(BaseException):
    pass


@pytest.mark.parametrize("moves", range(6))
def test_a_save_that_was_cut_off_does_not_load(tmp_path, monkeypatch, moves):
    finished(tmp_path, save_strategy="no")
    trainer, move, left = trainer_for(tmp_path, model=checkpoint(rope_theta=7.0)), shutil.move, iter(range(moves))

    def dying(*args):
        if next(left, None) is None:
            raise Killed
        move(*args)

    monkeypatch.setattr(shutil, "move", dying)
    with pytest.raises(Killed):
        trainer.save_model(str(tmp_path))
    with pytest.raises((OSError, ValueError)):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_full_disk_is_named_and_the_earlier_model_stays(tmp_path, monkeypatch):
    trainer = finished(tmp_path)
    before = contents(tmp_path)

    def full(*args, **kwargs):
        raise RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)")

    monkeypatch.setattr(trainer.processing_class, "save_pretrained", full)
    with pytest.raises(OSError, match="the disk is full"):
        trainer.save_model()
    assert contents(tmp_path) == before and not (tmp_path / ".saving").exists()
