import json

import pytest
from transformers import AutoModelForCausalLM

from tests.data_files import test_data_files
from tests.data_files.test_data_files import JSONL, ROWS, table
from tests.tiny_checkpoints import EOS, checkpoint, load, text_logp
from trl.cli import main
from trl.scripts import dpo, sft


write = test_data_files.write


def run(script, tmp_path, *args):
    common = [
        "--output_dir",
        str(tmp_path / "out"),
        "--use_cpu",
        "--bf16",
        "false",
        "--report_to",
        "none",
        "--max_steps",
        "1",
    ]
    script.main(*script.make_parser().parse_args_and_config([*common, "--logging_steps", "1", *args]))
    return json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())["log_history"]


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_sft_trains_and_evaluates_on_files(write, tmp_path, streaming):
    files = ["--dataset_name", write("a.csv", table()), "--dataset_eval_file", write("b.jsonl", JSONL)]
    logs = run(
        sft,
        tmp_path,
        "--model_name_or_path",
        checkpoint(),
        "--dataset_streaming",
        streaming,
        "--eval_strategy",
        "steps",
        *files,
    )
    initial, tokenizer = load()
    for actual, model in [
        (logs[0]["loss"], initial),
        (logs[1]["eval_loss"], AutoModelForCausalLM.from_pretrained(tmp_path / "out")),
    ]:
        total = sum(text_logp(model, tokenizer, row["prompt"], row["completion"] + EOS) for row in ROWS)
        assert actual == pytest.approx(-total / sum(len(row["completion"]) + 1 for row in ROWS), abs=1e-3)


def test_dpo_trains_on_a_file(write, tmp_path):
    logs = run(
        dpo,
        tmp_path,
        "--model_name_or_path",
        checkpoint(),
        "--dataset_name",
        write("a.csv", "Prompt;Chosen;Rejected\n6*7=;42;None\n"),
    )
    assert logs[0]["logps/chosen"] == pytest.approx(text_logp(*load(), "6*7=", f"42{EOS}"), abs=1e-3)


def test_a_bad_file_stops_the_script_before_the_model_loads(write, tmp_path):
    with pytest.raises(SystemExit, match="a.csv, line 1: .*expected prompt, chosen, rejected"):
        run(dpo, tmp_path, "--model_name_or_path", "no-such-model", "--dataset_name", write("a.csv", table()))


def test_the_command_exits_with_the_message_alone(write, capfd):
    with pytest.raises(SystemExit) as stopped:
        main(["sft", "--use_cpu", "--model_name_or_path", checkpoint(), "--dataset_name", write("a.jsonl", "{")])
    error = capfd.readouterr().err
    assert stopped.value.code == 1 and "a.jsonl, line 1" in error and "Traceback" not in error
