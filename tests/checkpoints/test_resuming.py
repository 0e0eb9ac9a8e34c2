import json
import random
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

from tests.support.resumed_runs import rows_for
from tests.support.tiny_checkpoints import assistant, checkpoint, load, logged, user
from tests.support.trainers import build, trained_weights
from trl import SFTConfig, TrlParser


@pytest.mark.parametrize("seed", range(18))
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, seed):
    rng, name = random.Random(seed), ["sft", "dpo", "reward", "kto", "grpo", "rloo"][seed % 6]
    rows = rows_for(name, rng.choice([4, 6, 7]))
    options = {
        "output_dir": tmp_path,
        "max_steps": 8,
        "learning_rate": 1e-2,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": rng.choice([1, 2])}
    if seed % 3 == seed // 6:
        rows = rows.to_iterable_dataset()
        rows = rows.shuffle(seed=0, buffer_size=4) if name in ("sft", "dpo") else rows
    if name in ("grpo", "rloo"):
        options |= {"num_iterations": rng.choice([1, 2, 3]), "beta": 0.1}
    is_lora = rng.random() < 0.3
    if name not in ("sft", "reward") and not is_lora and rng.random() < 0.5:
        options |= {"sync_ref_model": True, "ref_model_sync_steps": 2}

    def run(**kwargs):
        lora = {"peft_config": LoraConfig(lora_dropout=0.1)} if is_lora else {}
        return trained_weights(build(name, rows, **options, **lora), **kwargs)

    unbroken = run()
    assert run(resume_from_checkpoint=str(tmp_path / f"checkpoint-{rng.randint(1, 7)}")).equal(unbroken)


@pytest.fixture
def options(tmp_path):
    saving = {"output_dir": str(tmp_path / "out"), "save_strategy": "steps", "save_steps": 1}
    return saving | {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-2}


@pytest.mark.parametrize("flags", [[], ["true"], ["{out}"]])
def test_the_newest_whole_checkpoint_is_taken(tmp_path, options, caplog, flags):
    unbroken = trained_weights(build("sft", rows_for("sft"), **options))
    (tmp_path / "out/checkpoint-3/trainer_state.json").write_text('{"epoch": ')
    flags = ["--resume_from_checkpoint", *(flag.format(out=tmp_path / "out") for flag in flags), "--bf16", "false"]
    (args,) = TrlParser(SFTConfig).parse_args_and_config(flags)
    trainer = build("sft", rows_for("sft"), **options)
    assert trained_weights(trainer, resume_from_checkpoint=args.resume_from_checkpoint).equal(unbroken)
    assert "checkpoint-3 was not written to its end" in caplog.text and "will not go on" not in caplog.text


def test_no_checkpoint(options):
    with pytest.raises(ValueError, match="No valid checkpoint found"):
        build("sft", rows_for("sft"), **options).train(True)


@pytest.mark.parametrize(
    "rows, change, message",
    [
        (rows_for("sft").select([1, 0, 2, 3, 4, 5, 6]), {}, "has other rows or tokens"),
        (rows_for("sft"), {"gradient_accumulation_steps": 2}, "`gradient_accumulation_steps` was 1 and is 2"),
        (rows_for("sft"), {"seed": 7}, "`seed` was 42 and is 7"),
    ],
)
def test_another_run_is_refused_unless_it_is_asked_for(options, caplog, rows, change, message):
    build("sft", rows_for("sft"), **options).train()
    with pytest.raises(ValueError, match=f"{message}.*`resume_anyway`"):
        build("sft", rows, **options | change | {"max_steps": 4}).train(True)
    assert build("sft", rows, resume_anyway=True, **options | change | {"max_steps": 4}).train(True).global_step == 4
    assert message in caplog.text


def test_one_edited_row_in_thousands_and_another_stream_are_other_data(options):
    rows = [{"text": f"Row {at}"} for at in range(3000)]
    build("sft", rows, **options).train()
    with pytest.raises(ValueError, match="other rows"):
        build("sft", [*rows[:1501], {"text": "Row X"}, *rows[1502:]], **options).train(True)
    streams = [Dataset.from_list(part).to_iterable_dataset() for part in (rows[:9], rows[9:18])]
    build("sft", streams[0], overwrite_output_dir=True, **options).train()
    with pytest.raises(ValueError, match="other rows"):
        build("sft", streams[1], **options).train(True)


def test_an_adapter_on_another_base_is_refused(options):
    build("sft", rows_for("sft"), peft_config=LoraConfig(), **options).train()
    other = load()[0]
    other.model.layers[0].self_attn.q_proj.weight.data *= 2
    with pytest.raises(ValueError, match="another base"):
        build("sft", rows_for("sft"), other, peft_config=LoraConfig(), **options).train(True)


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_the_same_rows_in_a_step_may_be_batched_in_another_way(options, name):
    options |= {"optim": "sgd", "max_steps": 6, "per_device_train_batch_size": 4}
    unbroken = trained_weights(build(name, rows_for(name, 16), **options))
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    start = f"{options['output_dir']}/checkpoint-2"
    resumed = trained_weights(build(name, rows_for(name, 16), **options), resume_from_checkpoint=start)
    torch.testing.assert_close(resumed, unbroken, atol=1e-6, rtol=0)


def test_a_changed_weight_decay_applies(options):
    options |= {"lr_scheduler_type": "constant", "max_steps": 1}
    trainer = build("sft", rows_for("sft"), **options)
    trainer.train()
    start, ends = trainer.model.lm_head.weight.detach(), []
    for decay in (0.0, 0.5):
        trainer = build("sft", rows_for("sft"), **options | {"max_steps": 2, "weight_decay": decay})
        trainer.train(f"{options['output_dir']}/checkpoint-1")
        ends.append(trainer.model.lm_head.weight.detach())
    torch.testing.assert_close(ends[0] - ends[1], 1e-2 * 0.5 * start, atol=1e-7, rtol=0)


def test_the_schedule_goes_on_after_save_only_model(options):
    rates = []
    for start in (None, f"{options['output_dir']}/checkpoint-1"):
        trainer = build("sft", rows_for("sft"), save_only_model=True, **options)
        trainer.train(start)
        rates.append(logged(trainer, "learning_rate"))
    assert rates[0] == rates[1] == pytest.approx([1e-2, 2e-2 / 3, 1e-2 / 3])


def test_an_option_that_is_not_set_is_the_checkpoints(options):
    rows = [{"messages": user(f"Why {at}?") + assistant("So.")} for at in range(6)]
    unbroken = trained_weights(build("sft", rows, assistant_only_loss=False, max_length=20, **options))
    start = f"{options['output_dir']}/checkpoint-1"
    trainer = build("sft", rows, resume_from_checkpoint=start, **options)
    assert trained_weights(trainer, resume_from_checkpoint=start).equal(unbroken)
    with pytest.raises(ValueError, match="`max_length` was 20 and is None.*`assistant_only_loss` was False"):
        build("sft", rows, **options).train(start)


@pytest.mark.parametrize("step", [1, 2, 4])
def test_the_logs_and_the_weights_are_those_of_an_unbroken_run(options, step):
    rows = rows_for("sft", 4)
    options |= {"eval_strategy": "epoch", "eval_dataset": rows, "max_steps": 4, "logging_steps": 3}
    results = []
    for start in (None, f"{options['output_dir']}/checkpoint-{step}"):
        trainer = build("sft", rows, peft_config=LoraConfig(lora_dropout=0.5), **options)
        weights = trained_weights(trainer, resume_from_checkpoint=start)
        results.append(
            [
                *logged(trainer, "loss"),
                *logged(trainer, "eval_loss"),
                *logged(trainer, "train_loss"),
                weights.sum().item(),
            ]
        )
        assert logged(trainer, "num_tokens")[0] == 3 * 2 * len(trainer.train_dataset[0]["input_ids"])
    assert results[1] == pytest.approx(results[0], rel=1e-6) and len(results[0]) == 5


def test_a_changed_rate_is_honoured(options, caplog):
    options |= {"optim": "sgd", "lr_scheduler_type": "constant", "max_steps": 1}
    start = trained_weights(build("sft", rows_for("sft"), **options))
    moves = []
    for rate in (1e-2, 1e-3):
        trainer = build("sft", rows_for("sft"), **options | {"max_steps": 2, "learning_rate": rate})
        moves.append(trained_weights(trainer, resume_from_checkpoint=f"{options['output_dir']}/checkpoint-1") - start)
    torch.testing.assert_close(moves[1] * 10, moves[0], atol=2e-6, rtol=0)
    assert "`learning_rate` was 0.01 and is 0.001" in caplog.text


@pytest.mark.parametrize(
    "name, more",
    [
        ("dpo", {}),
        ("dpo", {"precompute_ref_log_probs": True}),
        ("kto", {}),
        ("grpo", {"beta": 0.1, "reward_funcs": lambda prompts, **kwargs: list(range(len(prompts)))}),
    ],
)
def test_a_reference_that_was_saved_over_is_refused(options, name, more):
    folder = shutil.copytree(checkpoint(), options["output_dir"] + "-start")
    trainer = build(name, rows_for(name), folder, **options | more)
    trainer.train()
    assert build(name, rows_for(name), folder, **options | more).train(True).global_step == 3
    trainer.save_model(folder)
    with pytest.raises(ValueError, match="had another base or reference model"):
        build(name, rows_for(name), folder, **options | more).train(True)


def test_a_checkpoint_with_no_note_of_its_run(tmp_path, options):
    unbroken = trained_weights(build("dpo", rows_for("dpo"), **options))
    for path in tmp_path.glob("out/**/*run.json"):
        path.unlink()
    trainer = build("dpo", rows_for("dpo"), **options)
    assert trained_weights(trainer, resume_from_checkpoint=tmp_path / "out/checkpoint-1").equal(unbroken)


def test_a_checkpoint_of_the_third_release(tmp_path, options, caplog):
    unbroken = trained_weights(build("dpo", rows_for("dpo"), **options))
    (tmp_path / "out/last_run.json").unlink()
    for step in (1, 3):
        shutil.rmtree(tmp_path / f"out/checkpoint-{step}")
    path = tmp_path / "out/checkpoint-2/run.json"
    record = json.loads(path.read_text())
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "seed", "data_seed")
    settings = {name: record["settings"][name] for name in names}
    path.write_text(
        json.dumps({"version": 1, "settings": settings, "data": record["data"], "reference": record["reference"]})
    )
    assert trained_weights(build("dpo", rows_for("dpo"), **options), resume_from_checkpoint=True).equal(unbroken)
    assert "keeps the rate" not in caplog.text
    build("dpo", rows_for("dpo"), **options | {"learning_rate": 0.5, "overwrite_output_dir": True}).train(
        str(path.parent)
    )
    assert "`learning_rate` is 0.5, but the optimizer keeps the rate" in caplog.text
