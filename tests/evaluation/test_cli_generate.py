"""`trl generate` writes the plain model's answers, and rows that the next stage trains on."""

import csv
import json

import pytest
import torch
from transformers import LlamaForCausalLM

from tests.support.scoring import QUESTIONS, greedy, reward_model
from tests.support.small_device import small_device
from tests.support.tiny_checkpoints import EOS, assistant, chat_prompt, checkpoint, load, user
from tests.support.trainers import build, texts
from trl.cli import main
from trl.data_files import load_data_file
from trl.scripts import grpo, rloo


MAPPING = ["--dataset_columns", '{"question": "text", "answer": "topic"}']
ROWS = [{"id": at, "text": question, "topic": "aza"[at]} for at, question in enumerate(QUESTIONS)]
TOKENS = load()[1].convert_tokens_to_ids(["a", "b", EOS])
# Answers of a few a's and b's, most of which end
ONLY_AB = {"max_new_tokens": 6, "temperature": 20.0, "suppress_tokens": sorted(set(range(260)) - set(TOKENS))}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))


def command(flags, output="out.jsonl", kwargs=None, name="rows.jsonl"):
    words = ["generate", "--model_name_or_path", checkpoint(), "--dataset_name", name, "--output_file", output]
    return [*words, *MAPPING, "--generation_kwargs", json.dumps(kwargs or {"max_new_tokens": 5}), *flags.split()]


def generate(flags="", output="out.jsonl", kwargs=None):
    assert main(command(f"{flags} --overwrite", output, kwargs)) == 0
    with open(output, "rb") as file:
        return list(map(json.loads, file))


def test_each_row_keeps_its_columns_and_gains_the_plain_models_answer(tmp_path):
    lines = generate("--per_device_eval_batch_size 2")
    assert [list(line.items()) for line in lines] == [
        [*row.items(), ("prediction", greedy(row["text"]))] for row in ROWS
    ]
    assert {path.name for path in tmp_path.iterdir()} == {"rows.jsonl", "out.jsonl"}


def test_a_batch_that_does_not_fit_gives_the_same_samples():
    flags = "--num_generations 4 --per_device_eval_batch_size 12 --prefix_sharing false"
    with small_device(70) as failures:
        lines = generate(flags)
    assert failures and lines == generate(flags, "with_room.jsonl")


def test_a_csv_with_no_answers_stays_text(tmp_path):
    (tmp_path / "a.csv").write_text('Code;Text;prediction\n007;=1+1;-5\n@x;"Ünï,\n""b""";\n', encoding="utf-8")
    assert main(command("", "out.csv", name="a.csv")) == 0
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["Code", "Text", "row_prediction", "prediction"]
    assert [row[:3] for row in rows] == [["007", "'=1+1", "-5"], ["'@x", 'Ünï,\n"b"', ""]]


def test_samples_follow_the_models_whole_distribution():
    lines = generate(
        "--num_generations 600 --max_samples 1 --per_device_eval_batch_size 600", kwargs={"max_new_tokens": 1}
    )
    model, tokenizer = load()
    ids = tokenizer(chat_prompt("Why?"), add_special_tokens=False, return_tensors="pt")["input_ids"]
    odds = model(ids).logits[0, -1].softmax(-1).detach()
    is_ascii = torch.tensor(
        [tokenizer.decode([token], skip_special_tokens=True).isascii() for token in range(len(odds))]
    )
    assert sum(line["prediction"].isascii() for line in lines) / 600 == pytest.approx(
        float(odds[is_ascii].sum()), abs=0.06
    )
    assert len({line["prediction"] for line in lines}) > 50 and lines[599]["sample"] == 599


def test_a_reward_model_scores(tmp_path):
    score = reward_model(tmp_path / "reward")
    rewards = [line["reward"] for line in generate("--reward_model_path reward")]
    assert rewards == pytest.approx([score(question, greedy(question)) for question in QUESTIONS], abs=1e-3)


SCORED = "--num_generations 12 --reward_funcs exact_match --system_prompt Hi"


@pytest.mark.parametrize("output", ["kept.jsonl", "kept.csv"])
def test_what_is_kept_is_trained_on_as_it_is(output, capsys):
    samples = generate(SCORED, kwargs=ONLY_AB)
    assert all(line["reward"] == (line["prediction"] == line["topic"]) for line in samples)
    solved = [row for row in ROWS if any(line["reward"] for line in samples if line["id"] == row["id"])]
    prompts = [f"<|im_start|>system\nHi{EOS}\n{chat_prompt(row['text'])}" for row in solved]
    assert 0 < len(solved) < 3

    assert main(command(f"{SCORED} --keep best --min_reward 1", output, ONLY_AB)) == 0
    assert texts(build("sft", load_data_file(output))) == [(f"{prompt}a{EOS}\n", f"a{EOS}\n") for prompt in prompts]
    assert main(command(f"{SCORED} --keep pairs --overwrite", output, ONLY_AB)) == 0
    assert f"{3 - len(solved)} of 3 prompts have samples that all tie" in capsys.readouterr().out
    pairs = load_data_file(output, "dpo")
    scored = [answer for _, answer in texts(build("dpo", pairs))]
    assert [answer == f"a{EOS}\n" for answer in scored] == [True] * len(solved) + [False] * len(solved)
    assert not build("reward", pairs).check_labels().findings


def test_a_killed_run_goes_on_where_it_stopped(monkeypatch):
    flags = "--num_generations 4 --per_device_eval_batch_size 4"
    expected = generate(flags)
    assert generate(f"{flags} --seed 1") != expected
    calls, real = [], LlamaForCausalLM.generate

    def counted(*args, **kwargs):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*args, **kwargs)

    monkeypatch.setattr(LlamaForCausalLM, "generate", counted)
    with pytest.raises(KeyboardInterrupt):
        generate(flags, "again.jsonl")
    assert generate(flags, "again.jsonl") == expected and len(calls) == 4


def test_two_processes_write_what_one_does(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = "--num_generations 4 --per_device_eval_batch_size 4 --reward_funcs exact_match"
    two = generate(f"{flags} --nproc_per_node 2", "two.jsonl")
    assert len(two) == 12 and (torch.cuda.is_available() or two == generate(flags))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--output_file out.txt", "ends in .jsonl or .csv"),
        ("--output_file rows.jsonl", "would overwrite the dataset"),
        ("--keep pairs --reward_funcs exact_match", "at least 2"),
        ("--keep best", "needs scores"),
        ('--reward_funcs exact_match --dataset_columns {"question":"text"}', "found the columns"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(flags, message, capsys, monkeypatch):
    monkeypatch.delattr("trl.fork.evaluation.candidate.load_stage")
    assert main(command(flags)) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    "script, row",
    [(grpo, {"prompt": "Why?", "completion": "a"}), (rloo, {"messages": user("Why?") + assistant("a")})],
)
@pytest.mark.parametrize("token, reward", [("a", 1), ("b", 0)])
def test_a_metric_is_a_reward_in_training(tmp_path, script, row, token, reward):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    others = sorted(set(range(260)) - {load()[1].convert_tokens_to_ids(token)})
    flags = (
        f"--model_name_or_path {checkpoint()} --dataset_name rows.jsonl --reward_funcs exact_match --output_dir out"
    )
    flags += (
        " --max_steps 1 --max_completion_length 1 --num_generations 8 --bf16 false --report_to none --logging_steps 1"
    )
    script.main(
        *script.make_parser().parse_args_and_config(
            [*flags.split(), "--generation_kwargs", json.dumps({"suppress_tokens": others})]
        )
    )
    state = json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())
    assert state["log_history"][0]["rewards/exact_match/mean"] == reward


def test_two_seeds_share_no_more_samples_than_chance():
    def samples(seed):
        lines = generate(f"--num_generations 16 --seed {seed}", kwargs={"max_new_tokens": 8, "temperature": 20.0})
        return {line["prediction"] for line in lines}

    assert samples(1) == samples(1) and not samples(1) & samples(2)


def test_every_column_comes_back_as_it_was(tmp_path, capsys):
    call = {"type": "function", "function": {"name": "add", "arguments": {"x": 0.3}}}
    row = {"prompt": "Why?", "text": "A note", "file": {"bytes": 120, "path": "x.txt"}, "call": [call], "trl_id": 7}
    (tmp_path / "odd.jsonl").write_text(json.dumps(row))
    flags = "--dataset_name odd.jsonl --output_file out.jsonl --generation_kwargs".split()
    assert main(["generate", "--model_name_or_path", checkpoint(), *flags, '{"max_new_tokens": 2}']) == 0
    line = json.loads((tmp_path / "out.jsonl").read_text())
    assert line == row | {"prediction": line["prediction"]}
    assert not any(word in capsys.readouterr().err for word in ("Flattening", "trl_origin", "eval dataset"))


def test_an_answer_that_a_reward_leaves_unscored_is_neither_best_nor_worst(tmp_path):
    code = (
        "def score(completions, **kwargs):\n    return [[None, -1.0, -2.0][at % 3] for at in range(len(completions))]"
    )
    (tmp_path / "partly.py").write_text(
        code + "\ndef zero(completions, **kwargs):\n    return [0.0] * len(completions)"
    )
    lines = generate("--num_generations 3 --reward_funcs partly.py:score partly.py:zero")
    assert [line["reward"] for line in lines] == [None, -1, -2] * 3
