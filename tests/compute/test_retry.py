"""A step that runs out of memory ends as one that had room."""

import subprocess
import sys

import pytest
import torch
from datasets import Dataset

from tests.support.budgets import NAMES, assert_same_logs, trainer_for, watch
from tests.support.shared_runs import dataset_for
from tests.support.small_device import small_device
from tests.support.tiny_checkpoints import checkpoint, run_two_processes
from tests.support.trainers import trained_weights


LARGE = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
ROWS = [{"input_ids": list(range(20, 20 + length))} for length in (5, 9, 60, 7)]


def compare(name, device, *args, **options):
    default = trainer_for(name, *args, **LARGE | options)
    expected = trained_weights(default)
    trainer = trainer_for(name, *args, **LARGE | options)
    with device as failures:
        weights = trained_weights(trainer)
    torch.testing.assert_close(weights, expected, atol=2e-5, rtol=1e-4)
    assert_same_logs(trainer, default)
    return failures


@pytest.mark.parametrize(
    "where, after", [("forward", 0), ("backward", 0), ("gradients", 2), ("backward", 2), ("gradients", 4)]
)
@pytest.mark.parametrize("name", NAMES)
def test_the_weights_and_the_logs_are_those_of_a_run_with_room(name, where, after, caplog):
    """With two layers, `after=2` fails in the second micro-batch, and `after=4` in the second step."""
    rows = list(dataset_for("Reward" if name == "DPO" else name, False)) * 2
    assert compare(name, small_device(230, where, after), rows)
    assert caplog.text.count("A step ran out of memory") == 1


@pytest.mark.parametrize("name", ["DPO", "GRPO"])
def test_with_a_lora_images_and_checkpointing(name):
    assert compare(name, small_device(230), has_images=True, lora=True, gradient_checkpointing=True)


def test_a_budget_that_is_too_large_is_lowered():
    assert compare("SFT", small_device(120, "backward"), max_tokens_per_pass=5000)


def test_auto_find_batch_size_means_this_retry():
    assert compare("SFT", small_device(230, "gradients", after=4), auto_find_batch_size=True, max_steps=3)


def test_where_a_step_cannot_be_split_auto_find_batch_size_is_the_trainers():
    trainer = trainer_for("SFT", neftune_noise_alpha=1.0, auto_find_batch_size=True, **LARGE)
    with small_device(230) as failures:
        assert trainer.train().global_step == 2
    assert failures and trainer._train_batch_size < 6


def test_a_shape_that_cudnn_lacks_is_no_lack_of_memory():
    def refuse(*args):
        raise RuntimeError(
            "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input."
        )

    trainer = trainer_for("SFT")
    trainer.model.model.norm.register_forward_hook(refuse)
    with pytest.raises(RuntimeError, match="^cuDNN error") as failure:
        trainer.train()
    assert not hasattr(failure.value, "__notes__")


@pytest.mark.parametrize("name", NAMES)
def test_evaluation(name):
    options = {"eval_dataset": Dataset.from_list(list(dataset_for("Reward" if name == "DPO" else name, False)))}
    options |= {"per_device_eval_batch_size": 6}
    if name in ("SFT", "DPO"):
        options |= {"predict_with_generate": True, "generation_kwargs": {"max_new_tokens": 4, "do_sample": True}}
    expected = trainer_for(name, **options).evaluate()
    with small_device(120) as failures:
        metrics = trainer_for(name, **options).evaluate()
    assert failures
    keys = [key for key in expected if not any(word in key for word in ("time", "second", "rewards/accuracies"))]
    assert {key: metrics[key] for key in keys} == pytest.approx({key: expected[key] for key in keys}, abs=1e-3)


@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_precomputing(name):
    column = "ref_chosen_logps" if name == "DPO" else "ref_logps"
    expected = trainer_for(name, precompute_ref_log_probs=True, **LARGE).train_dataset[column]
    with small_device(120) as failures:
        trainer = trainer_for(name, precompute_ref_log_probs=True, **LARGE)
    assert failures and list(trainer.train_dataset[column]) == pytest.approx(list(expected), abs=1e-3)


def test_the_smaller_size_is_kept_also_by_a_resumed_run(tmp_path):
    options = LARGE | {"max_steps": 3, "output_dir": tmp_path, "save_strategy": "steps", "save_steps": 1}
    with small_device(230) as failures:
        expected = trained_weights(trainer_for("SFT", **options))
        count = len(failures)
        resumed = trained_weights(trainer_for("SFT", **options), resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert len(failures) == count <= 2 and torch.equal(resumed, expected)


def test_a_row_that_does_not_fit_alone_is_named_after_a_checkpoint(tmp_path):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "output_dir": tmp_path}
    trainer = trainer_for("SFT", ROWS, train_sampling_strategy="sequential", save_strategy="steps", **options)
    with small_device(40), pytest.raises(torch.OutOfMemoryError, match="Row 2 .* 60 tokens.*`max_length=(3[6-9]|40)`"):
        trainer.train()
    assert (tmp_path / "checkpoint-1").is_dir()


@pytest.mark.parametrize("options", [{"label_smoothing_factor": 0.1}, {"padding_free": True, "max_length": None}])
def test_a_loss_that_cannot_be_split_says_what_to_lower(options):
    with small_device(40), pytest.raises(torch.OutOfMemoryError) as failure:
        trainer_for("SFT", ROWS, **options).train()
    assert "Lower `per_device_train_batch_size`" in failure.value.__notes__[0]


def test_the_optimizers_step_is_not_run_again(monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch.optim.SGD, "step", fail)
    with pytest.raises(torch.OutOfMemoryError) as failure:
        trainer_for("SFT").train()
    assert "optimizer's step" in failure.value.__notes__[0]


def test_a_run_with_room_keeps_its_micro_batches():
    trainer = trainer_for("SFT", ROWS, train_sampling_strategy="sequential", max_steps=1)
    sizes = watch(trainer)
    trainer.train()
    assert sizes == [2 * 9, 2 * 60]


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="It limits a Linux process's memory")
def test_a_real_failure_to_allocate():
    code = "from tests.compute.test_retry import train_with_a_limit; train_with_a_limit()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "A step ran out of memory" in result.stderr, result.stderr[-3000:]


def train_with_a_limit():
    import psutil

    rows = [{"input_ids": [20 + (row * place) % 90 for place in range(100)]} for row in range(32)]
    options = {"per_device_train_batch_size": 32, "gradient_accumulation_steps": 1, "max_steps": 1}
    model = checkpoint(intermediate_size=8192)  # an MLP keeps 400 MB of such a batch
    expected = trained_weights(trainer_for("SFT", rows, model, max_tokens_per_pass=100, **options))
    trainer, process = trainer_for("SFT", rows, model, **options), psutil.Process()
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 400 * 2**20, psutil.RLIM_INFINITY))
    torch.testing.assert_close(trained_weights(trainer), expected, atol=1e-6, rtol=1e-4)


def test_one_of_two_processes_fails_alone():
    run_two_processes(__file__)


if __name__ == "__main__":
    import os

    is_small = os.environ["RANK"] == "1"
    for name, where, after in [
        ("SFT", "backward", 2),
        ("DPO", "forward", 0),
        ("KTO", "gradients", 2),
        ("GRPO", "forward", 0),
    ]:
        rows = list(dataset_for("Reward" if name == "DPO" else name, False)) * 4
        assert (
            bool(compare(name, small_device(230 if is_small else 9999, where, after), rows, auto_find_batch_size=True))
            == is_small
        )
    with small_device(40), pytest.raises(torch.OutOfMemoryError, match="Row 2 .* 60 tokens"):
        trainer_for("SFT", ROWS, per_device_train_batch_size=1, auto_find_batch_size=True).train()
    with small_device(40), pytest.raises(torch.OutOfMemoryError) as failure:
        trainer_for("SFT", [ROWS[2]] * 4).train()
    assert (
        "`max_tokens_per_pass" in failure.value.__notes__[0] and "`auto_find_batch_size`" in failure.value.__notes__[0]
    )
