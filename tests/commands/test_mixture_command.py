import json

import datasets
import pytest
import yaml

from tests.support.tiny_checkpoints import checkpoint
from trl.fork.commands.file_arguments import load_splits
from trl.scripts import sft


ALPACA = [{"instruction": f"Add {number}", "input": "", "output": "Done"} for number in range(20)]
CALL = {"from": "function_call", "value": '{"name": "add", "arguments": {}}'}
AGENT = [
    {"conversations": [{"from": "human", "value": f"Hi {n}"}, CALL], "tools": '[{"name": "add"}]'} for n in range(20)
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "alpaca.json").write_text(json.dumps(ALPACA))
    (tmp_path / "agent.jsonl").write_text("\n".join(map(json.dumps, AGENT)))
    good = [f"Tree {number}?,Oak" for number in range(20)]
    (tmp_path / "faq.csv").write_text("\n".join(["q,a", "Empty,", *good, "a,b,c", ",Oak"]))
    (tmp_path / "mine.py").write_text("def swap(row):\n    return {'query': row['a'], 'response': row['q']}\n")


def parse(*flags):
    return sft.make_parser().parse_args_and_config([*flags, "--use_cpu", "--bf16", "false", "--output_dir", "out"])


def test_one_config_trains_on_three_files_and_reports_each(tmp_path, capsys):
    faq = {"path": "faq.csv", "dataset_columns": {"question": "q", "answer": "a"}}
    config = {"datasets": [{"path": "alpaca.json"}, {"path": "agent.jsonl", "max_rows": 10}, faq]}
    config |= {"test_split_size": 0.2, "skip_bad_rows": True, "model_name_or_path": checkpoint(), "max_steps": 1}
    config |= {"accept_label_findings": ["content_lost"]}  # the tiny template writes no calls
    (tmp_path / "mix.yaml").write_text(yaml.dump(config))
    sft.main(*parse("--config", "mix.yaml", "--load_best_model_at_end"))
    log = json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())["log_history"]
    assert {"eval_alpaca_loss", "eval_agent_loss", "eval_faq_loss", "eval_loss"} <= {
        key for line in log for key in line
    }
    skipped = map(json.loads, (tmp_path / "out/skipped_rows.jsonl").read_text().splitlines())
    assert [(row["file"], row["line"]) for row in skipped] == [("faq.csv", 2), ("faq.csv", 23), ("faq.csv", 24)]
    assert ["23", "3", "16", "4"] in [line.split()[-4:] for line in capsys.readouterr().err.splitlines()]


def splits(*flags):
    script, args, _, mixture = parse(*flags)
    return load_splits(script, args, mixture, "sft")


def test_several_names_and_an_eval_file():
    train, test = splits("--dataset_name", "alpaca.json", "agent.jsonl", "--dataset_eval_file", "alpaca.json")
    assert (len(train), len(test)) == (40, 20)
    with pytest.raises(SystemExit, match="'oops' is not one"):
        splits("--dataset_name", "alpaca.json", "oops")


def test_a_transform_on_a_file_and_on_a_dataset(tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/train.jsonl").write_text('{"q": "Tree?", "a": "Oak"}')
    for name in ("hub", "hub/train.jsonl"):
        train, _ = splits("--dataset_name", name, "--dataset_transform", "mine.py:swap")
        assert [(row["prompt"][0]["content"], row["completion"][0]["content"]) for row in train] == [("Oak", "Tree?")]


def test_a_misspelt_key_of_an_entry(tmp_path):
    (tmp_path / "mix.yaml").write_text("datasets:\n- {path: faq.csv, max_row: 3}")
    with pytest.raises(SystemExit, match="may have .*max_rows"):
        parse("--config", "mix.yaml")
