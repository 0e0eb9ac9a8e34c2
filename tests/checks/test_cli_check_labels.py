import json
import re
import shutil

import pytest

from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, image, load, user
from trl.cli import main


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(rows, *args, model_type="llama"):
        shutil.copytree(
            checkpoint(model_type), "model", ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
        )
        (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return main(["check-labels", "--model_name_or_path", "model", "--dataset_name", "train.jsonl", *args])

    return check


def test_a_gpu_config_runs_without_weights_and_writes_only_the_report(check, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(
        "output_dir: out\nbf16: true\ntf32: true\nuse_peft: true\nload_in_4bit: true\ndeepspeed: ds.json\npush_to_hub: true\n"
        "attn_implementation: flash_attention_2\nreport_to: wandb\nmax_length: 8\n"
    )
    rows = [{"prompt": "Hi", "completion": "yo"}, {"prompt": "Much too long", "completion": "yo"}]
    assert check(rows, "--config", "run.yaml", "--report_json", "report.json") == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["rows"], report["trained_tokens"]) == (2, 3)
    assert [(item["code"], item["severity"], item["count"], item["rows"]) for item in report["findings"]] == [
        ("rows_dropped", "warning", 1, [1])
    ]
    assert "trained | yo" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"model", "train.jsonl", "run.yaml", "report.json"}


def test_errors_exit_1_unless_accepted(check, tmp_path):
    image().save(tmp_path / "a.png")
    rows = [{"messages": user("?") + assistant("A cat."), "images": ["a.png"], "audios": ["a.wav"]}]
    assert check(rows, model_type="qwen2_vl") == 1
    assert check(rows, "--accept_label_findings", "content_lost", model_type="qwen2_vl") == 0


@pytest.mark.parametrize(
    "options, scored", [((), f"trained | Oak.{EOS}"), (("--trainer", "reward"), "trained | Tree?")]
)
def test_pairs(check, tmp_path, capsys, options, scored):
    rows = [{"question": "Tree?", "chosen": "Oak.", "rejected": answer} for answer in ("Moss.", "Oak.")]
    assert check(rows, "--report_json", "report.json", *options) == 0
    chosen, rejected = capsys.readouterr().out.split("First sample, rejected:")
    assert scored in chosen and f"trained | Moss.{EOS}" in rejected
    report = json.loads((tmp_path / "report.json").read_text())
    assert [(item["code"], item["rows"]) for item in report["findings"]] == [("identical_answers", [1])]


def test_the_eval_file_is_checked(check, tmp_path, capsys):
    (tmp_path / "eval.jsonl").write_text('{"input_ids": [1, 20, 21], "labels": [-100, -100, 21]}')
    assert check([{"text": "Fine."}], "--dataset_eval_file", "eval.jsonl") == 1
    assert "eos_not_trained" in capsys.readouterr().out.partition("Labels of the eval dataset")[2]


def test_a_cloned_template_may_add_tokens(check, tmp_path):
    tokenizer = load()[1]
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "source")
    assert check([{"messages": user("Hi") + assistant("<new>")}], "--chat_template_path", "source") == 0


def test_a_missing_model_is_a_message(capsys):
    assert main(["check-labels", "--dataset_name", "train.jsonl"]) == 1
    assert "--model_name_or_path" in capsys.readouterr().err


@pytest.mark.parametrize("more", [["--test_split_size", "1"], ["train.jsonl"], ["--trainer", "grpo"]])
def test_a_warning_of_loading_counts_in_the_report(check, tmp_path, capsys, more):
    rows = [{"messages": user(f"{number}?") + assistant("So.")} for number in range(3)]
    assert check([{"data": rows}], *more) == 0
    report = capsys.readouterr().out.partition("Labels of the eval")[0]
    assert "WARNING file_warning\n" in report and "No findings" not in report


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_the_prompt_of_an_online_trainer(check, capsys, name):
    rows = [{"system": "Be brief.", "question": "Why?", "answer": "7"}]
    assert check(rows, "--trainer", name, "--reward_funcs", "a.py:b") == 0
    output = capsys.readouterr().out
    assert f"ignored | Be brief.{EOS}" in output and "ignored | <|im_start|>assistant" in output


def test_a_row_that_is_skipped_in_a_batch_counts_in_the_report(check, tmp_path, capsys):
    image().save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:-900])
    files = ["cut.png" if at == 7 else "whole.png" for at in range(12)]
    rows = [{"prompt": user(f"{at}?"), "completion": assistant("So."), "image": file} for at, file in enumerate(files)]
    assert check(rows, "--skip_bad_rows", model_type="qwen2_vl") == 0
    assert re.search(r"rows_skipped in 1 row \(.*, line 8\)", capsys.readouterr().out)
