"""No finished step is lost to an error, and no run is resumed from another run's checkpoint."""

import resource
import signal

import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from tests.support.resumed_runs import rows_for
from tests.support.tiny_checkpoints import logged
from tests.support.trainers import build, trained_weights


pytestmark = pytest.mark.quick


class Kill(TrainerCallback):
    """Ends the run as SIGKILL would, with no chance to save."""

    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == self.step:
            raise KeyboardInterrupt


def trainer_for(folder, name="sft", **options):
    saving = {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 2, "max_steps": 8}
    return build(name, rows_for(name), **saving | {"per_device_train_batch_size": 2, "learning_rate": 1e-2} | options)


def names(folder):
    return sorted(path.name for path in folder.glob("*checkpoint*"))


def test_a_folder_that_an_earlier_release_gave_two_runs(tmp_path, caplog):
    trainer_for(tmp_path / "first").train()
    second = {"learning_rate": 1e-3, "save_total_limit": 1}
    with pytest.raises(KeyboardInterrupt):
        trainer_for(tmp_path / "out", callbacks=[Kill(5)], **second).train()
    (tmp_path / "first/checkpoint-8").rename(tmp_path / "out/checkpoint-8")
    with pytest.raises(ValueError, match="holds checkpoint-8, which this run did not write"):
        trainer_for(tmp_path / "out", **second).train(True)
    assert "checkpoint-8 was left by an earlier run" in caplog.text
    resumed = trained_weights(
        trainer_for(tmp_path / "out", overwrite_output_dir=True, **second), resume_from_checkpoint=True
    )
    assert resumed.equal(trained_weights(trainer_for(tmp_path / "alone", **second)))


def test_a_kill_while_saving_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    def save(value, path, real=torch.save):
        if "checkpoint-4/rng" in str(path):
            raise KeyboardInterrupt
        real(value, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save)
        trainer_for(tmp_path / "out", save_total_limit=1).train()
    resumed = trained_weights(trainer_for(tmp_path / "out", save_total_limit=1), resume_from_checkpoint=True)
    assert resumed.equal(trained_weights(trainer_for(tmp_path / "alone"))) and names(tmp_path / "out") == [
        "checkpoint-8"
    ]


def test_a_file_that_a_subclass_puts_into_the_checkpoint_first_is_kept(tmp_path):
    class Early(type(trainer_for(tmp_path))):
        def _save_checkpoint(self, model, trial):
            (tmp_path / "checkpoint-2").mkdir()
            (tmp_path / "checkpoint-2/mine.txt").touch()
            super()._save_checkpoint(model, trial)

    trainer_for(tmp_path, trainer_class=Early, max_steps=2).train()
    assert (tmp_path / "checkpoint-2/mine.txt").exists() and (tmp_path / "checkpoint-2/optimizer.pt").exists()


@pytest.mark.parametrize(
    "name, options, in_eval, step",
    [
        ("sft", {"gradient_accumulation_steps": 2}, False, 3),
        ("dpo", {}, False, 3),
        ("sft", {"eval_strategy": "epoch", "eval_dataset": rows_for("sft")}, True, 4),
        ("grpo", {"gradient_accumulation_steps": 2, "num_iterations": 2}, False, 3),
        ("rloo", {}, False, 3),
    ],
)
def test_an_error_leaves_a_checkpoint_of_the_last_finished_step(tmp_path, name, options, in_eval, step):
    options = options | {"max_steps": 5, "save_steps": 500, "logging_steps": 2}

    def make(folder):
        return trainer_for(tmp_path / folder, name, peft_config=LoraConfig(lora_dropout=0.3), **options)

    trainer, calls = make("out"), []

    def fail(module, *_):  # in the last micro-batch, when gradients and random numbers are already used
        if trainer.state.global_step == step and module.training != in_eval:
            calls.append(None)
            if len(calls) == options.get("gradient_accumulation_steps", 1):
                raise TimeoutError("The judge timed out.")

    trainer.model.get_base_model().model.norm.register_forward_hook(fail)
    with pytest.raises(TimeoutError, match=f"resume_from_checkpoint=.*checkpoint-{step}"):
        trainer.train()
    weights = trained_weights(resumed := make("out"), resume_from_checkpoint=True)
    assert weights.equal(trained_weights(unbroken := make("unbroken")))
    for key in ("loss", "train_loss", "eval_loss"):
        assert logged(resumed, key) == pytest.approx(logged(unbroken, key), abs=1e-6)
    assert logged(resumed, "num_tokens")[-1] == logged(unbroken, "num_tokens")[-1]


@pytest.mark.parametrize("event, strategy", [("on_optimizer_step", "steps"), ("on_step_begin", "no")])
def test_nothing_is_saved_in_the_middle_of_an_update_or_against_the_strategy(tmp_path, event, strategy):
    def fail(self, args, state, *_, **__):
        assert state.global_step < 1

    with pytest.raises(AssertionError):
        trainer_for(
            tmp_path, callbacks=[type("Fail", (TrainerCallback,), {event: fail})], save_strategy=strategy
        ).train()
    assert not names(tmp_path)


def test_a_disk_that_takes_no_more_is_named(tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    class Fill(TrainerCallback):
        def on_save(self, *args, **kwargs):  # the weights still fit, and the optimizer's state does not
            resource.setrlimit(
                resource.RLIMIT_FSIZE, ((tmp_path / "checkpoint-2/optimizer.pt").stat().st_size * 3 // 4, limits[1])
            )

    try:
        with pytest.raises(
            OSError, match=r"(?s)checkpoint-4 could not be written.*last whole checkpoint is .*checkpoint-2"
        ):
            trainer_for(tmp_path, callbacks=[Fill], logging_strategy="no").train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert names(tmp_path) == ["checkpoint-2"]
