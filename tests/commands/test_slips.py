import contextlib
import subprocess

import pytest

from tests.support.tiny_checkpoints import checkpoint
from trl.cli import main
from trl.fork.commands.slips import refuse_slips
from trl.scripts import sft


pytestmark = pytest.mark.quick


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "run", None)  # nothing may be launched
    (tmp_path / "slip.yaml").write_text("lerning_rate: 0.1")
    (tmp_path / "lora.yaml").write_text("lora_r: 16")
    (tmp_path / "broken.yaml").write_text("a: [")
    return ["--bf16", "false", "--model_name_or_path", checkpoint(), "--output_dir", "out"]


@pytest.mark.parametrize(
    "slip, message",
    [
        ("--lerning_rate 0.1", "Did you mean --learning_rate?"),
        ("--config slip.yaml", "Did you mean --learning_rate?"),
        ("--config broken.yaml", "broken.yaml"),
        ("--config gone.yaml", "No such file"),
        ("--nproc_per_node 2 oops", "'oops' belongs to no flag"),
        ("--max_steps many", "invalid int value"),
        ("--model_name_or_path ./out/sft", "there is no folder ./out/sft"),
        ("--model_name_or_path my-model", "there is no folder my-model"),
        ("--model_name_or_path .", "has no config.json"),
        ("--do_train false", "always trains"),
        ("--resume_from_checkpoint", "No valid checkpoint found in out"),
    ],
)
@pytest.mark.parametrize("name", ["sft", "grpo"])
def test_a_slip_gets_one_line(flags, name, slip, message):
    with pytest.raises(SystemExit) as stopped:
        main([name, *flags, *slip.split()])
    assert message in stopped.value.code and "\n" not in stopped.value.code


def test_no_model(flags):
    with pytest.raises(SystemExit, match="Give --model_name_or_path"):
        main(["dpo", *flags[:2]])


@pytest.mark.parametrize(
    "more, stops",
    [
        ("--lora_target_modules q_proj", True),
        ("--config lora.yaml", True),
        ("--lora_r 4 --use_peft --do_train", False),
        ("--nproc_per_node 2 --standalone --nnodes=1 --accelerate_config zero2 --num_processes 2", False),
    ],
)
def test_what_goes_on_to_the_launch(flags, more, stops):
    with pytest.raises(SystemExit, match="without --use_peft") if stops else contextlib.nullcontext():
        assert refuse_slips(sft.make_parser(), [*flags, *more.split()]) is None
