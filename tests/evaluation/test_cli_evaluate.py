"""`trl evaluate` gives the numbers of the plain model, row by row."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.tiny_checkpoints import EOS, assistant, chat_prompt, checkpoint, load, text_logp, user
from tests.trainers import build
from trl.cli import main
from trl.evaluation.scores import Score, difference


peft = pytest.importorskip("peft")

QUESTIONS = ["Why?", "Name a tree.", "So?"]


def evaluate(tmp_path, rows, *flags, model=None):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = [
        "evaluate",
        "--model_name_or_path",
        model or checkpoint(),
        "--dataset_name",
        str(tmp_path / "rows.jsonl"),
    ]
    command += ["--output_dir", str(tmp_path / "out"), "--generation_kwargs", '{"max_new_tokens": 5}']
    if code := main([*command, "--per_device_eval_batch_size", "2", *map(str, flags)]):
        return code
    lines = (tmp_path / "out/rows.jsonl").read_text(encoding="utf-8").splitlines()
    return json.loads((tmp_path / "out/metrics.json").read_text()), list(map(json.loads, lines))


def greedy(question):
    model, tokenizer = load()
    ids = tokenizer(chat_prompt(question), add_special_tokens=False, return_tensors="pt")["input_ids"]
    return tokenizer.decode(model.generate(ids, max_new_tokens=5)[0, ids.size(1) :], skip_special_tokens=True)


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
    assert summary["difference"]["exact_match"] == {"value": 1, "low": 1, "high": 1}
    assert summary["difference"]["loss"]["high"] < 0 and "+1.000 to +1.000" in capsys.readouterr().out
    trainer.model.generation_config.eos_token_id = [0]
    trainer.save_model()
    assert evaluate(tmp_path, rows, model=trainer.args.output_dir)[0]["metrics"]["never_stopped"] == 1


def reward_model(folder):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1)
    model.save_pretrained(folder), load()[1].save_pretrained(folder)

    def score(question, answer):
        return model(
            **load()[1](f"{chat_prompt(question)}{answer}{EOS}\n", add_special_tokens=False, return_tensors="pt")
        ).logits.item()

    return score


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


def test_the_interval_covers_noise():
    rng = np.random.default_rng(0)
    gaps = [difference(*(Score.of(rng.normal(size=60).tolist()) for _ in range(2))) for _ in range(40)]
    assert sum(gap["low"] < 0 < gap["high"] for gap in gaps) >= 35
    assert np.mean([gap["high"] - gap["low"] for gap in gaps]) == pytest.approx(2 * 1.96 * (2 / 60) ** 0.5, rel=0.1)


@pytest.mark.parametrize(
    "rows, flags, message",
    [
        ([{"question": "Why?", "answer": "So."}, {"question": "Why?"}], [], "line 2: `answer` is missing"),
        ([{"a": 1}], [], "found the columns"),
        ([{"question": "Why?"}], ["--baseline", "no/such/folder"], "no model or adapter at 'no/such/folder'"),
        ([{"question": "Why?"}], ["--reward_model_path", checkpoint()], "is not a reward model"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(tmp_path, rows, flags, message, capsys, monkeypatch):
    monkeypatch.delattr("trl.evaluation.candidate.create_model_from_path")
    assert evaluate(tmp_path, rows, *flags) == 1 and message in capsys.readouterr().err
