"""A training command says what it trains, what came of it, and how to compare that with its start."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.support.tiny_checkpoints import EOS, checkpoint, load
from trl.cli import main
from trl.scripts import dpo, grpo, reward, sft


pytest.importorskip("peft")

PAIRS = [{"q": f"{number}?", "chosen": "Yes.", "rejected": "No" if number % 4 else "Yes."} for number in range(8)]


@pytest.mark.parametrize(
    "script, columns, more, findings",
    [
        (sft, {"question": "q", "answer": "chosen", "rejected": None}, "", "No findings."),
        (dpo, {"question": "q"}, "--learning_rate 1e-3", "identical_answers."),
        (reward, {"question": "q"}, "--accept_label_findings identical_answers", "No findings."),
        (
            grpo,
            {"question": "q", "answer": "chosen"},
            "--reward_funcs chrf --max_completion_length 3 --num_generations 2",
            "No findings.",
        ),
    ],
)
def test_the_first_and_the_last_lines(tmp_path, monkeypatch, capsys, script, columns, more, findings):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my rows.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    flags = f"--model_name_or_path {checkpoint()} --use_peft --lora_r 2 --lora_target_modules q_proj --output_dir out {more}"
    flags += " --test_split_size 2 --seed 3 --max_steps 2 --eval_steps 1 --bf16 false --report_to none --per_device_train_batch_size 2"
    data = ["--dataset_name", "my rows.jsonl", "--dataset_columns", json.dumps(columns)]
    script.main(*script.make_parser().parse_args_and_config([*flags.split(), *data]))
    lines = capsys.readouterr().out.splitlines()

    config = load()[0].config
    trainable = config.num_hidden_layers * 2 * 2 * config.hidden_size + config.hidden_size * (script is reward)
    assert lines[0].startswith(f"Training {trainable} of ") and lines[-3].endswith(findings)
    log = json.loads((tmp_path / "out/checkpoint-2/trainer_state.json").read_text())["log_history"]
    first, last = (entry["eval_loss"] for entry in log if "eval_loss" in entry)
    assert f"eval_loss {first:.4g} at step 1, {last:.4g} at step 2" in [" ".join(line.split()) for line in lines]

    assert main([*shlex.split(lines[-1])[1:], "--generation_kwargs", '{"max_new_tokens": 3}']) == 0
    scores = json.loads((tmp_path / "out/scores/metrics.json").read_text())
    assert scores["rows"] == 2 and ("baseline" in scores) == (script is not reward)
    if script is sft:  # so they are the rows that were held out
        assert scores["metrics"]["loss"] == pytest.approx(last, rel=1e-4)


def test_a_refusal_comes_without_a_traceback(tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Why?", "answer": f"So.{EOS}And so."}))
    flags = f"--model_name_or_path {checkpoint()} --dataset_name rows.jsonl --bf16 false --report_to none"
    run = subprocess.run([sys.executable, sft.__file__, *flags.split()], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert "error: Training would go wrong" in run.stderr and "rows.jsonl, line 1" in run.stderr
