"""An answer is its text and its calls, for metrics, rewards and files alike."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from scipy import stats
from transformers import AutoTokenizer, LlamaForCausalLM

from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, load, user
from tests.support.tiny_families import merging_tokenizer, template
from tests.support.trainers import build, texts
from trl.cli import main
from trl.fork.commands.file_arguments import load_splits
from trl.fork.commands.functions import load_reward_function
from trl.scripts import grpo, sft


PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}, "seats": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "ferry", "description": "Next ferry", "parameters": PARAMETERS}}]


def calling(*arguments, name="ferry"):
    calls = [{"type": "function", "function": {"name": name, "arguments": item}} for item in arguments]
    return [{"role": "assistant", "content": "Looking.", "tool_calls": calls}]


def written(*arguments, name="ferry"):
    return "\n".join(
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': item})}\n</tool_call>" for item in arguments
    )


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def says(monkeypatch):
    """Have every model answer by the first key that is in the last turn of its prompt."""
    script, tokenizer = {}, load()[1]

    def generate(self, input_ids, **kwargs):
        asked = [tokenizer.decode(ids).split("<|im_start|>")[-2] for ids in input_ids]
        answers = [next(text for key, text in script.items() if key in turn) + EOS for turn in asked]
        ids = tokenizer(answers, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt")
        return torch.cat([input_ids, ids["input_ids"].to(input_ids.device)], dim=1)

    monkeypatch.setattr(LlamaForCausalLM, "generate", generate)
    return script


def write(rows):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["--dataset_name", "rows.jsonl"]


def evaluate(rows, *flags):
    if main(["evaluate", "--model_name_or_path", checkpoint(), *write(rows), "--output_dir", "out", *flags]):
        return None
    return json.loads(Path("out/metrics.json").read_text())


@pytest.mark.parametrize("comment", ["", "{# mine #}"])
def test_calls_are_equal_by_their_names_and_values(says, comment):
    kiel, oslo = {"port": "Kiel", "seats": 20}, {"port": "Oslo"}
    says["same"] = written(oslo, {"seats": 20.0, "port": "Kiel"})
    says |= {"value": written(kiel, {"port": "Riga"}), "name": written(kiel, oslo, name="bus"), "none": "Looking."}
    rows = [{"messages": user(key) + calling(kiel, oslo), "tools": TOOLS} for key in says]
    rows += [{"messages": user("none") + assistant("Looking."), "tools": TOOLS}]
    Path("t.jinja").write_text(comment + template("qwen2_5"))
    expected = {"exact_match": 2 / 5, "call_decision": 4 / 5, "call_name": 2 / 4, "call_arguments": 1 / 4}

    metrics = evaluate(rows, "--chat_template_path", "t.jinja")["metrics"]
    assert {name: metrics[name] for name in expected} == expected
    trainer = build("sft", rows, chat_template_path="t.jinja", predict_with_generate=True)
    metrics = trainer.evaluate(Dataset.from_list(rows, on_mixed_types="use_json"))
    assert {name: metrics[f"eval_{name}"] for name in expected} == expected


def test_each_turn_that_calls_is_scored_and_intervals_go_by_conversation(says):
    says |= {"Kiel": written({"port": "Kiel"}), "14:00": "At two.", "": "No."}
    rows = []
    for port, time in [("Kiel", "14:00"), ("Kiel", "15:00"), ("Oslo", "15:00")] * 3:
        result = [{"role": "tool", "content": {"at": time}}]
        rows.append({"messages": user(port) + calling({"port": port}) + result + assistant("At two."), "tools": TOOLS})
    summary = evaluate(rows, "--chat_template_path", "qwen2_5")
    lines = list(map(json.loads, Path("out/rows.jsonl").read_text().splitlines()))
    assert [(line["row"], line.get("turn"), line["exact_match"]) for line in lines[:4]] == [
        (0, None, 1),
        (0, 1, 1),
        (1, None, 0),
        (1, 1, 1),
    ]
    shares = np.array([1, 0.5, 0] * 3)
    expected = stats.t.interval(0.95, 8, shares.mean(), stats.sem(shares))
    assert list(summary["intervals"]["exact_match"].values()) == pytest.approx(expected)
    trainer = build("sft", rows, chat_template_path="qwen2_5")
    assert summary["metrics"]["loss"] == pytest.approx(trainer.evaluate(trainer.train_dataset)["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("wrong", [0, 1])
def test_an_interval_by_conversation_has_a_width_and_ends_at_one(says, wrong):
    says |= {"Kiel": written({"port": "Kiel"}), "14:00": "At two.", "": "No."}
    rows = []
    for time in ["15:00"] * wrong + ["14:00"] * (8 - wrong):
        result = [{"role": "tool", "content": {"at": time}}]
        turns = user("Kiel") + calling({"port": "Kiel"}) + result + assistant("At two.")
        rows.append({"messages": turns, "tools": TOOLS})
    ends = evaluate(rows, "--chat_template_path", "qwen2_5")["intervals"]["exact_match"]
    shares = np.array([0.5] + [1] * 7)
    by_student = stats.t.interval(0.95, 7, shares.mean(), stats.sem(shares))[0]
    by_wilson = 8 / (8 + 1.96**2)
    assert ends == pytest.approx({"low": by_student if wrong else by_wilson, "high": 1}, abs=1e-4)


@pytest.mark.parametrize("name", ["grpo", "rloo", "ppo"])
def test_the_reward_is_for_the_call_and_a_function_gets_it_parsed(says, name):
    says |= {"Kiel": f"Looking.\n{written({'port': 'Kiel'})}", "Oslo": "Looking."}
    flags = write(
        [{"messages": user(port) + calling({"port": port}), "tools": TOOLS} for port in ("Kiel", "Oslo")] * 2
    )
    options, args, _, mixture = grpo.make_parser().parse_args_and_config([*flags, "--reward_funcs", "exact_match"])
    tokenizer, seen = load()[1], set()
    tokenizer.chat_template = template("qwen2_5")

    def reward(completions, prompts, **columns):
        values = load_reward_function("exact_match")(completions, **columns)
        for prompt, (turn,), value in zip(prompts, completions, values, strict=True):
            seen.add((prompt[0]["content"], json.dumps(turn.get("tool_calls")), value))
        return values

    more = {"response_length": 99} if name == "ppo" else {"max_completion_length": 99}
    rows = load_splits(options, args, mixture, "grpo")[0]
    build(name, rows, processing_class=tokenizer, reward_funcs=reward, max_steps=2, **more).train()
    assert seen == {("Kiel", json.dumps(calling({"port": "Kiel"})[0]["tool_calls"]), 1), ("Oslo", "null", 0)}


@pytest.mark.parametrize("answer, cause", [(calling({}), "tool call"), (assistant("No."), "`tools` are left out")])
def test_a_model_that_would_not_see_a_row_is_not_scored(answer, cause, capsys):
    assert evaluate([{"messages": user("When?") + answer, "tools": TOOLS}], "--chat_template_path", "smollm2") is None
    error = capsys.readouterr().err
    assert cause in error and "--chat_template_path" in error


def test_the_command_that_a_run_prints_gives_both_models_its_template(capsys):
    flags = write([{"messages": user(f"{at}?") + calling({"port": "Kiel"}), "tools": TOOLS} for at in range(4)])
    flags += f"--model_name_or_path {checkpoint()} --chat_template_path qwen2_5 --test_split_size 2".split()
    flags += "--learning_rate 0 --max_steps 1 --output_dir sft --report_to none".split()
    sft.main(*sft.make_parser().parse_args_and_config(flags))
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]
    assert main([*command, "--generation_kwargs", '{"max_new_tokens": 2}']) == 0
    assert json.loads(Path("sft/scores/metrics.json").read_text())["difference"]["loss"]["value"] == 0

    parsed = AutoTokenizer.from_pretrained("sft").parse_response(written({"port": "Kiel"}), prefix="")
    assert parsed["tool_calls"] == calling({"port": "Kiel"})[0]["tool_calls"]


@pytest.mark.parametrize(
    "call",
    [
        {"name": "ferry", "parameters": {"port": "Kiel"}},
        {"name": "ferry", "args": {"port": "Kiel"}, "id": "a", "type": "tool_call"},
        {"function": {"name": "ferry", "arguments": "{'port': 'Kiel'}"}},
        {"function": {"name": "ferry", "arguments": json.dumps(json.dumps({"port": "Kiel"}))}},
    ],
)
def test_a_call_trains_as_it_was_meant(call):
    row = {"messages": [*user("When?"), {"role": "assistant", "content": "", "tool_calls": [call]}], "tools": TOOLS}
    assert texts(build("sft", [row], chat_template_path="qwen2_5"))[0][1] == f"{written({'port': 'Kiel'})}{EOS}\n"


def test_calls_that_are_cut_short_or_unknown_and_tools_beside_plain_text():
    with pytest.raises(ValueError, match="Row 0 .*must be a JSON object"):
        build("sft", [{"messages": user("When?") + calling('{"port": "Ki')}], chat_template_path="qwen2_5")
    row = {"messages": user("When?") + calling({"to": "Kiel"}, name="bus"), "tools": TOOLS}
    (finding,) = build("sft", [row], chat_template_path="qwen2_5").check_labels().findings
    assert (finding.code, finding.severity) == ("unknown_tool", "warning")
    row = {"prompt": "When?", "completion": "At two.", "tools": TOOLS}
    assert "Next ferry" in texts(build("sft", [row], chat_template_path="qwen2_5"))[0][0]


@pytest.mark.parametrize("each_turn", [None, False])
def test_an_answer_is_trained_after_the_tokens_of_inference(each_turn):
    tokenizer = merging_tokenizer(template("qwen2_5"), eos=EOS)
    tokenizer.add_tokens(["\n<tool_call>"])  # which takes in the prompt's last line break
    messages = [*user("When?"), calling({"port": "Kiel"})[0] | {"content": ""}]
    options = {"processing_class": tokenizer, "train_each_turn": each_turn}
    (row,) = build("sft", [{"messages": messages}], checkpoint(vocab_size=512), **options).train_dataset
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
    assert (row["input_ids"][: len(prompt)] == prompt) == (each_turn is None)
    assert written({"port": "Kiel"}) in tokenizer.decode([label for label in row["labels"] if label != -100])
