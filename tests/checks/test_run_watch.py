"""A run that cannot learn says so, and a sound one says nothing."""

import pytest
import torch
from datasets import Dataset
from transformers import TrainerCallback

from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, load, user
from tests.support.trainers import build, trained_weights
from tests.support.watched_runs import ROWS, codes
from trl.label_check import LabelCheckError


peft = pytest.importorskip("peft")


def run(name, model=None, **options):
    trainer = build(
        name,
        ROWS[name],
        model,
        **{"max_steps": 4, "per_device_train_batch_size": 2, "gradient_checkpointing": False} | options,
    )
    trainer.train()
    return trainer


HALF = {"model_init_kwargs": {"dtype": "bfloat16"}}


@pytest.mark.parametrize("name", ROWS)
def test_updates_that_half_precision_rounds_away(name, caplog):
    seen = []

    class Listen(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            seen.append("weights_not_moving" in caplog.text)

    run(name, learning_rate=1e-6, max_steps=22, callbacks=[Listen], **HALF)
    first, last = [record.message for record in caplog.records if "weights_not_moving" in record.message]
    assert seen == [False] * 20 + [True] * 2
    assert "dtype=torch.float32" in first and last.startswith("Training has ended")


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 1e-6},
        {"learning_rate": 0.0},
        {"learning_rate": 1e-3} | HALF,
        {"learning_rate": 1e-3, "warmup_steps": 10_000, "max_steps": 22} | HALF,
        {"learning_rate": 2e-6, "peft_config": peft.LoraConfig()} | HALF,
        {"learning_rate": 1e-6, "accept_label_findings": ["weights_not_moving"]} | HALF,
        {"learning_rate": 1e-6, "check_dataset_labels": False} | HALF,
    ],
)
def test_no_warning(options, caplog):
    run("dpo", **options)
    assert not [record.message for record in caplog.records if record.name.startswith("trl")]


def test_an_adapter_in_half_precision_trains_in_float32():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(load()[0].bfloat16(), config, autocast_adapter_dtype=False)
    before = {name: weight.float().clone() for name, weight in model.named_parameters() if weight.requires_grad}
    assert not run("sft", model, learning_rate=1e-6).run_findings
    for name, weight in before.items():
        assert (model.get_parameter(name).cpu() != weight).float().mean() > 0.9


@pytest.mark.parametrize("scale, steps, found", [(2.0**100, 5, 1), (2.0**24, 14, 0)])
def test_steps_that_the_scaler_skips(scale, steps, found):
    model = load()[0]
    model.model.norm.weight.register_hook(lambda gradient: gradient.half().float())
    trainer = build("sft", ROWS["sft"], model, max_steps=steps, use_cpu=True)
    trainer.args.fp16 = True  # a CPU has no scaler of its own
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    trainer.train()
    assert ["skipped 5 steps in a row" in finding.message for finding in trainer.run_findings] == [True] * found


def test_a_loss_that_does_not_depend_on_what_is_trainable():
    model = load()[0].requires_grad_(False)
    model.unused = torch.nn.Linear(2, 2)
    assert codes(run("sft", model, gradient_checkpointing=True)) == ["weights_not_moving"]


def test_it_changes_no_number():
    options = {"max_steps": 21, "learning_rate": 1e-2, "per_device_train_batch_size": 1}
    watched, plain = (
        trained_weights(build("sft", ROWS["sft"], check_dataset_labels=on, **options)) for on in (None, False)
    )
    assert watched.equal(plain)


def test_a_check_that_crashes_is_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("trl.fork.checks.run.setup.WeightSample.moved", lambda self: 1 / 0)
    assert run("sft").state.global_step == 4
    assert "run stopped early: ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("name", ROWS)
def test_eval_rows_that_are_trained_on(name):
    other = {
        key: value and user("Other?") + value[1:] if key in ("prompt", "messages") else value
        for key, value in ROWS[name][0].items()
    }
    trainer = run(name, eval_dataset=Dataset.from_list([other, ROWS[name][2]]), max_steps=1)
    assert [(finding.code, finding.rows) for finding in trainer.run_findings] == [("eval_in_train", [1])]
    if name != "kto":
        assert [finding.code for finding in trainer.check_labels("eval").findings] == ["eval_in_train"]


def test_a_target_that_matches_nothing():
    with pytest.raises(LabelCheckError, match=r"target_unmatched.*\['v_prj'\]"):
        run("sft", peft_config=peft.LoraConfig(target_modules=["q_proj", "v_prj"]))


def test_packing_without_position_ids():
    with pytest.raises(LabelCheckError, match="packing_leaks"):
        run("sft", checkpoint("bloom"), packing=True)
    assert not codes(run("sft", packing=True, max_steps=1))


@pytest.mark.parametrize(
    "messages, code", [(user("Why?"), "no_answer"), (user(f"Say {EOS} now.") + assistant("No."), "marker_in_text")]
)
def test_more_findings_of_the_label_check(messages, code):
    report = build("sft", [ROWS["sft"][0], {"messages": messages}]).check_labels()
    assert [(finding.code, finding.rows) for finding in report.findings] == [(code, [1])]


@pytest.mark.parametrize("name, own, raised", [("sft", 2e-5, 2e-4), ("dpo", 1e-6, 1e-5), ("reward", 1e-4, 1e-4)])
def test_a_lora_with_no_rate_gets_ten_times_that_of_all_weights(name, own, raised, caplog):
    def rate(**options):
        return run(name, max_steps=1, **options).optimizer.param_groups[0]["initial_lr"]

    assert rate() == rate(peft_config=peft.LoraConfig(), learning_rate=float(str(own))) == own
    assert "ten times" not in caplog.text
    assert rate(peft_config=peft.LoraConfig()) == raised
    assert ("ten times" in caplog.text) == (raised != own)
