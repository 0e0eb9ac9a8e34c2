"""`trl evaluate` gives the numbers of the plain model, row by row."""

import json
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.scoring import QUESTIONS, greedy, reward_model
from tests.support.small_device import small_device
from tests.support.tiny_checkpoints import EOS, assistant, chat_prompt, checkpoint, load, text_logp, user
from tests.support.trainers import build
from trl.cli import main
from trl.fork.commands.file_arguments import load_splits
from trl.scripts import sft


peft = pytest.importorskip("peft")


def evaluate(tmp_path, rows, *flags, model=None):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = [
        "evaluate",
        "--model_name_or_path",
        model or checkpoint(),
        "--dataset_name",
        str(tmp_path / "rows.jsonl"),
    ]
    command += ["--overwrite", "--output_dir", str(tmp_path / "out"), "--generation_kwargs", '{"max_new_tokens": 5}']
    if code := main([*command, "--per_device_eval_batch_size", "2", *map(str, flags)]):
        return code
    lines = (tmp_path / "out/rows.jsonl").read_text(encoding="utf-8").splitlines()
    return json.loads((tmp_path / "out/metrics.json").read_text()), list(map(json.loads, lines))


@pytest.mark.parametrize("flags", [[], ["--max_tokens_per_pass", 50]])
def test_a_batch_that_does_not_fit(tmp_path, flags):
    rows = [{"question": question * 2, "answer": "No."} for question in ("Why is it?", "So is that?")]
    with small_device(60) as failures:
        summary, lines = evaluate(tmp_path, rows, *flags)
    logps = [text_logp(*load(), chat_prompt(row["question"]), f"No.{EOS}\n") for row in rows]
    assert summary["metrics"]["loss"] == pytest.approx(-sum(logps) / 10, rel=1e-4)
    assert [line["prediction"] for line in lines] == [greedy(row["question"]) for row in rows]
    assert bool(failures) == (not flags)


def test_answers(tmp_path):
    answers = ["No.", "An oak.", "Yes"]
    summary, lines = evaluate(
        tmp_path, [{"question": q, "answer": a} for q, a in zip(QUESTIONS, answers, strict=True)]
    )
    logps = [text_logp(*load(), chat_prompt(q), f"{a}{EOS}\n") for q, a in zip(QUESTIONS, answers, strict=True)]
    assert summary["metrics"]["loss"] == pytest.approx(-sum(logps) / sum(len(a) + 2 for a in answers), rel=1e-4)
    assert [line["prediction"] for line in lines] == list(map(greedy, QUESTIONS))
    assert (summary["metrics"]["never_stopped"], summary["metrics"]["exact_match"]) == (1, 0)


def test_an_adapter_against_its_baseline_with_the_stops_that_were_saved(tmp_path, capsys):
    rows = [{"messages": user(question) + assistant("ok")} for question in QUESTIONS]
    trainer = build(
        "sft",
        rows,
        peft_config=peft.LoraConfig(target_modules="all-linear"),
        max_steps=60,
        learning_rate=0.03,
        assistant_only_loss=True,
    )
    trainer.train(), trainer.save_model()
    summary, _ = evaluate(tmp_path, rows, "--baseline", checkpoint(), model=trainer.args.output_dir)
    assert summary["difference"]["exact_match"]["value"] == 1 and summary["difference"]["loss"]["high"] < 0
    assert "(may be noise)" in capsys.readouterr().out.partition("exact_match")[2]  # three rows prove nothing
    trainer.model.generation_config.eos_token_id = [0]
    trainer.save_model()
    assert evaluate(tmp_path, rows, model=trainer.args.output_dir)[0]["metrics"]["never_stopped"] == 1


@pytest.mark.parametrize("by_reward_model", [False, True])
def test_pairs(tmp_path, by_reward_model):
    score = (
        reward_model(tmp_path / "reward")
        if by_reward_model
        else lambda q, a: text_logp(*load(), chat_prompt(q), f"{a}{EOS}\n")
    )
    pairs = [("Yes, it is.", "No."), ("Oak", "A moss, I think."), ("A", "Bb")]
    rows = [{"question": q, "chosen": a, "rejected": b} for q, (a, b) in zip(QUESTIONS, pairs, strict=True)]
    summary, lines = evaluate(tmp_path, rows, model=str(tmp_path / "reward") if by_reward_model else None)
    expected = [[score(row["question"], row[key]) for key in ("chosen", "rejected")] for row in rows]
    np.testing.assert_allclose([[line["chosen_score"], line["rejected_score"]] for line in lines], expected, atol=1e-3)
    assert summary["metrics"] == {"accuracy": pytest.approx(np.mean([a > b for a, b in expected]))}


def test_prompts(tmp_path):
    score = reward_model(tmp_path / "reward")
    (tmp_path / "mine.py").write_text("def given(answer, **_):\n    return [number or None for number in answer]\n")
    rows = [{"question": question, "answer": number} for number, question in enumerate(QUESTIONS)]
    summary, lines = evaluate(
        tmp_path, rows, "--reward_funcs", f"{tmp_path}/mine.py:given", "--reward_model_path", tmp_path / "reward"
    )
    assert summary["metrics"]["reward/given"] == 1.5 and lines[0]["reward/given"] is None
    assert [line["reward/model"] for line in lines] == pytest.approx(
        [score(q, greedy(q)) for q in QUESTIONS], abs=1e-3
    )
    assert list(evaluate(tmp_path, [{"messages": user("Why?")}])[0]["metrics"]) == ["never_stopped", "length"]


def test_the_data_options_of_training_and_its_config(tmp_path):
    (tmp_path / "mine.py").write_text("def shout(row):\n    return row | {'text': row['text'].upper()}\n")
    config = {"dataset_columns": {"question": "text", "answer": "topic"}, "learning_rate": 0.1, "use_peft": True}
    config |= {"system_prompt": "Be brief.", "dataset_transform": f"{tmp_path}/mine.py:shout", "stratify_by": "topic"}
    (tmp_path / "run.yaml").write_text(json.dumps(config | {"max_rows": 8, "test_split_size": 2}))
    rows = [{"id": number, "text": f"q{number}", "topic": "ab"[number // 6], "length": "x"} for number in range(12)]
    summary, lines = evaluate(tmp_path, rows, "--config", tmp_path / "run.yaml", "--skip_loss", "--test_split_size", 2)
    flags = ["--config", f"{tmp_path}/run.yaml", "--dataset_name", f"{tmp_path}/rows.jsonl", "--bf16", "false"]
    options, args, _, mixture = sft.make_parser().parse_args_and_config(flags)
    assert [line["id"] for line in lines] == load_splits(options, args, mixture, "sft")[1]["id"][:]
    assert [(line["topic"], line["row_length"]) for line in lines] == [("a", "x"), ("b", "x")]
    assert lines[0]["prompt"] == f"<|im_start|>system\nBe brief.{EOS}\n" + chat_prompt(f"Q{lines[0]['id']}")
    assert "loss" not in summary["metrics"]
    (tmp_path / "run.yaml").write_text("max_row: 3")
    with pytest.raises(SystemExit, match="Did you mean --max_rows"):
        evaluate(tmp_path, rows, "--config", tmp_path / "run.yaml")


def test_a_dataset_is_scored_on_its_test_split(tmp_path):
    (tmp_path / "hub").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"hub/{split}.jsonl").write_text(json.dumps({"question": "Why?", "answer": split}))
    assert evaluate(tmp_path, [], "--dataset_name", tmp_path / "hub")[1][0]["reference"] == "test"


def test_a_metric_is_of_the_whole_set(tmp_path, monkeypatch):
    sacrebleu = pytest.importorskip("sacrebleu")
    (tmp_path / "balanced.py").write_text(
        "def recall(predictions, references):\n"
        "    hits = [[p == r for p, r in zip(predictions, references) if r == name] for name in set(references)]\n"
        "    return sum(sum(own) / len(own) for own in hits) / len(hits)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    rows = [{"question": "Why?", "answer": greedy("Why?")}] * 9 + [{"question": "So?", "answer": "a long other one"}]
    summary, lines = evaluate(tmp_path, rows, "--generation_metrics", "chrf", "balanced.recall")
    corpus = sacrebleu.corpus_chrf([line["prediction"] for line in lines], [[row["answer"] for row in rows]])
    assert summary["metrics"]["chrf"] == pytest.approx(corpus.score) and summary["metrics"]["recall"] == 0.5
    assert summary["intervals"]["recall"]["low"] < 0.5 < summary["intervals"]["recall"]["high"]


def test_a_metric_cannot_take_the_place_of_the_loss(tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text("def loss(predictions, references):\n    return 7\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert evaluate(tmp_path, [{"question": "Why?", "answer": "So."}], "--generation_metrics", "mine.loss") == 1
    assert "Two metrics are named ['loss']" in capsys.readouterr().err


def test_a_baselines_saved_rows_give_what_the_model_gives(tmp_path, capsys):
    rows = [{"question": question, "answer": "An oak."[at:]} for at, question in enumerate(QUESTIONS)]
    other = checkpoint(hidden_size=16)
    expected, _ = evaluate(tmp_path, rows, "--baseline", other)
    evaluate(tmp_path, rows, model=other)
    assert not (tmp_path / "out/baseline_rows.jsonl").exists()
    saved = (tmp_path / "out").rename(tmp_path / "saved")
    assert evaluate(tmp_path, rows, "--baseline", saved)[0] == expected
    assert evaluate(tmp_path, rows[::-1], "--baseline", saved) == 1 and "other `data`" in capsys.readouterr().err

    summary = json.loads((saved / "metrics.json").read_text())  # as the third release wrote them
    (saved / "metrics.json").write_text(
        json.dumps({key: summary[key] for key in ("model", "dataset", "rows", "metrics")})
    )
    keys = ("row", "prompt", "prediction", "reference", "loss", "never_stopped", "length", "exact_match")
    lines = map(json.loads, (saved / "rows.jsonl").read_bytes().splitlines())
    (saved / "rows.jsonl").write_text("\n".join(json.dumps({key: line[key] for key in keys}) for line in lines))
    del expected["difference"]["loss"]
    assert evaluate(tmp_path, rows, "--baseline", saved)[0]["difference"] == expected["difference"]


def test_another_tokenizer_is_compared_per_byte(tmp_path, caplog):
    model, tokenizer = load()
    tokenizer.add_tokens(["An oak"])
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(tmp_path / "other"), tokenizer.save_pretrained(tmp_path / "other")
    summary, _ = evaluate(
        tmp_path, [{"question": q, "answer": "An oak é"} for q in QUESTIONS], "--baseline", tmp_path / "other"
    )
    for scores, pair in ((summary, load()), (summary["baseline"], (model, tokenizer))):
        nats = -sum(text_logp(*pair, chat_prompt(question), f"An oak é{EOS}\n") for question in QUESTIONS)
        assert scores["metrics"]["loss_per_byte"] == pytest.approx(nats / 27, rel=1e-4)
    assert not {"loss", "length"} & summary["difference"].keys() and "different tokenizers" in caplog.text


def test_pairs_against_a_reference_with_a_tie_and_nan(tmp_path, caplog):
    pairs = [("Yes, it is.", "No."), ("Oak", "A moss, I think."), ("Fern", "Bb"), ("A", "A")]
    rows = [{"question": "Why?", "chosen": chosen, "rejected": rejected} for chosen, rejected in pairs]
    summary, _ = evaluate(tmp_path, rows, "--baseline", checkpoint(hidden_size=16))

    def reward(answer):
        policy, reference = (
            text_logp(*pair, chat_prompt("Why?"), f"{answer}{EOS}\n") for pair in (load(), load(hidden_size=16))
        )
        return policy - reference

    wins = sum(reward(chosen) > reward(rejected) for chosen, rejected in pairs)
    assert summary["metrics"]["dpo_accuracy"] == (wins + 0.5) / 4 and re.search(
        r"tie in 1 row \(.*line 4\)", caplog.text
    )
    broken = AutoModelForCausalLM.from_pretrained(checkpoint())
    broken.model.embed_tokens.weight.data[load()[1].convert_tokens_to_ids("F")] = torch.nan
    broken.save_pretrained(tmp_path / "broken"), load()[1].save_pretrained(tmp_path / "broken")
    _, lines = evaluate(tmp_path, rows, "--per_device_eval_batch_size", 1, model=str(tmp_path / "broken"))
    assert lines[2]["accuracy"] is None and re.search(r"NaN in 1 row \(.*line 3\)", caplog.text)


def test_an_answer_that_is_labelled_false_is_no_reference(tmp_path, caplog):
    rows = [{"question": "Why?", "answer": "So.", "label": label} for label in (True, False, True)]
    assert [line["row"] for line in evaluate(tmp_path, rows)[1]] == [0, 2] and "line 2) whose label" in caplog.text


def test_a_row_past_the_models_positions(tmp_path, capsys):
    rows = [{"question": question, "answer": "So."} for question in ("Why?", "Why? " * 9)]
    assert evaluate(tmp_path, rows, model=checkpoint("gpt2", n_positions=40)) == 1
    assert "line 2 has 69 tokens, but" in capsys.readouterr().err


@pytest.mark.parametrize(
    "rows, flags, message",
    [
        ([{"question": "Why?", "answer": "So."}, {"question": "Why?"}], [], "line 2: `answer` is missing"),
        (
            [{"question": "Why?"}, {"question": "Why?", "answer": "So."}],
            [],
            "rows.jsonl, line 1), but there is in the others",
        ),
        (
            [{"messages": user("Why?")}, {"messages": user("Why?") + assistant("So.")}],
            [],
            "rows.jsonl, line 1), but there is in the others",
        ),
        ([{"a": 1}], [], "found the columns"),
        ([{"question": "Why?"}], ["--baseline", "no/such/folder"], "no model or adapter at 'no/such/folder'"),
        ([{"question": "Why?"}], ["--reward_model_path", checkpoint()], "is not a reward model"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(tmp_path, rows, flags, message, capsys, monkeypatch):
    monkeypatch.delattr("trl.fork.evaluation.candidate.load_stage")
    assert evaluate(tmp_path, rows, *flags) == 1 and message in capsys.readouterr().err


def test_an_answer_that_kto_calls_bad_is_no_reference(tmp_path):
    rows = [{"question": "Why?", "answer": "So.", "kto_tag": tag} for tag in ("good", "bad", "good")]
    assert [line["row"] for line in evaluate(tmp_path, rows)[1]] == [0, 2]
