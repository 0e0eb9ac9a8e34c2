"""`max_tokens_per_pass="auto"` measures a budget, and changes no result."""

import re

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import trl
from tests.support.budgets import NAMES, compare, trainer_for, watch
from tests.support.small_device import small_device
from tests.support.tiny_checkpoints import assistant, checkpoint, image, load, user
from tests.support.trainers import trained_weights
from trl.fork.compute.passes import auto
from trl.fork.compute.passes.measuring import optimizer_bytes
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling


ROWS = [{"input_ids": [20 + (row * place + row) % 90 for place in range(60)]} for row in range(24)]
ONE_STEP = {"per_device_train_batch_size": 24, "gradient_accumulation_steps": 1, "max_steps": 1}


@pytest.fixture
def free(monkeypatch):
    return lambda mebibytes: monkeypatch.setattr(auto, "free_memory", lambda device: int(mebibytes * 2**20))


def chosen(caplog):
    (line,) = re.findall(r"chose ([\d,]+) tokens, or ([\d,]+) with", caplog.text)
    return [int(number.replace(",", "")) for number in line]


@pytest.mark.parametrize("name", NAMES)
def test_the_results_are_the_same(name, free, caplog):
    free(24 if torch.cuda.is_available() else 8)
    assert max(compare(name, budget="auto", gradient_checkpointing=True)) <= chosen(caplog)[1] < 3000


def test_images():
    assert compare("DPO", budget="auto", has_images=True, lora=True)


def test_a_model_whose_images_cannot_be_split(caplog):
    rows = [{"prompt": user("?"), "completion": assistant("Cat."), "images": [image(64, 64, n)]} for n in range(2)]
    model, processor = load("qwen2_vl")
    collator = DataCollatorForVisionLanguageModeling(processor)
    options = {
        "data_collator": lambda rows: collator(rows) | {"extra": torch.zeros(1)},
        "remove_unused_columns": False,
    }
    trainer_for("SFT", rows, model, max_tokens_per_pass="auto", **options).train()
    assert "its `extra` cannot be divided among its rows" in caplog.text


def test_the_command_line():
    parse = trl.TrlParser([trl.SFTConfig]).parse_args_into_dataclasses
    for text, value in (("auto", "auto"), ("Auto", "auto"), ("512", 512)):
        assert parse(["--max_tokens_per_pass", text, "--use_cpu", "--bf16", "false"])[0].max_tokens_per_pass == value
    with pytest.raises(ValueError, match='at least 1, or "auto"'):
        trl.SFTConfig(max_tokens_per_pass="4k")


@pytest.mark.skipif(torch.cuda.is_available(), reason="It counts the CPU's allocations")
def test_a_step_takes_much_of_the_free_memory_and_no_more(free):
    free(40)
    trainer = trainer_for("SFT", ROWS, checkpoint(intermediate_size=2048), max_tokens_per_pass="auto", **ONE_STEP)
    trainer.train()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        trainer.train()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert 6 < torch.tensor(changes).cumsum(0).max() / 2**20 < 40


def test_with_room_nothing_is_recomputed():
    trainer = trainer_for("SFT", ROWS, max_tokens_per_pass="auto", gradient_checkpointing=True, **ONE_STEP)
    sizes = watch(trainer)
    trainer.train()
    assert sum(size > 60 for size in sizes) == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="The free memory is chosen for a CPU's costs")
def test_a_long_shared_prefix_is_recomputed_and_not_repeated(free, caplog):
    free(52)
    rows = [{"input_ids": [20 + place % 90 for place in range(150)] + [20 + row] * 5} for row in range(24)]
    model = checkpoint(intermediate_size=512, num_hidden_layers=8)
    trainer = trainer_for("SFT", rows, model, max_tokens_per_pass="auto", **ONE_STEP)
    sizes = watch(trainer)
    trainer.train()
    assert 155 < chosen(caplog)[0] < 270 and sizes[-2:] == [270, 270]


def test_the_longest_row_is_tried_before_the_first_step():
    rows = [*ROWS, {"input_ids": [30] * 200}]
    trainer = trainer_for("SFT", rows, max_tokens_per_pass="auto", train_sampling_strategy="sequential")
    with small_device(100), pytest.raises(torch.OutOfMemoryError, match="Row 24 .* 200 tokens.*`max_length=(9.|100)`"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="A GPU raises an error, so there the row is tried")
def test_a_row_that_would_get_the_process_killed_is_not_tried(free):
    free(4)
    trainer = trainer_for("SFT", [*ROWS, {"input_ids": [30] * 1000}], max_tokens_per_pass="auto")
    sizes = watch(trainer)
    with pytest.raises(torch.OutOfMemoryError, match="Row 24 .* 1,000 tokens"):
        trainer.train()
    assert max(sizes) < 100


def test_a_resumed_run_keeps_the_budget(free, tmp_path):
    options = ONE_STEP | {"max_steps": 2, "output_dir": tmp_path, "save_strategy": "steps", "save_steps": 1}
    free(8)
    expected = trained_weights(trainer_for("SFT", ROWS, max_tokens_per_pass="auto", **options))
    free(800)
    trainer = trainer_for("SFT", ROWS, max_tokens_per_pass="auto", **options)
    weights = trained_weights(trainer, resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert trainer.state.global_step == 2 and torch.allclose(weights, expected, 0, 1e-6 * torch.cuda.is_available())


def test_what_cannot_be_split_runs_whole_with_a_note(caplog):
    assert compare("SFT", budget="auto", label_smoothing_factor=0.1)
    assert caplog.text.count("Each micro-batch runs whole, since `label_smoothing_factor`") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "optim", ["adamw_torch", "adamw_torch_fused", "adafactor", "sgd", "rmsprop", "adamw_bnb_8bit"]
)
def test_the_optimizers_state_is_foreseen(optim, dtype):
    if "bnb" in optim:  # which remembers earlier optimizers' weights by their places
        pytest.importorskip("bitsandbytes").optim.GlobalOptimManager.get_instance().initialize()
    model = checkpoint(hidden_size=256, intermediate_size=512, vocab_size=260)
    trainer = trainer_for("SFT", ROWS, model, optim=optim, model_init_kwargs={"dtype": dtype}, max_steps=1)
    foreseen = optimizer_bytes(trainer.create_optimizer()).total()
    trainer.train()
    states = [value for state in trainer.optimizer.state.values() for value in state.values()]
    actual = sum({value.data_ptr(): value.nbytes for value in states if torch.is_tensor(value)}.values())
    # bitsandbytes is told to keep the embeddings' state in float32
    assert foreseen == pytest.approx(actual, abs=0.3 * trainer.model.num_parameters())
    assert optimizer_bytes(trainer.optimizer).total() == 0


def test_every_layer_is_checkpointed_in_a_pass_that_needs_it():
    options = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"every_n_layers": 2}}
    trainer = trainer_for("SFT", ROWS, max_tokens_per_pass=30, gradient_checkpointing=None, max_steps=1, **options)
    flags = []
    trainer.model.model.norm.register_forward_hook(
        lambda *_: flags.append([layer.gradient_checkpointing for layer in trainer.model.model.layers])
    )
    trainer.train()
    assert flags[-1] == [True, True]
    assert [layer.gradient_checkpointing for layer in trainer.model.model.layers] == [True, False]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="FlexAttention has a backward pass only on a GPU")
def test_flex_attention(caplog):
    options = {"model_init_kwargs": {"attn_implementation": "flex_attention"}, "max_steps": 1}
    trainer_for("SFT", ROWS, checkpoint(hidden_size=64), max_tokens_per_pass="auto", **options).train()
    assert chosen(caplog)


def test_sharing_that_was_turned_off_stays_off():
    trainer = trainer_for("SFT", [ROWS[0]] * 24, max_tokens_per_pass=2000, prefix_sharing=False, **ONE_STEP)
    sizes = watch(trainer)
    trainer.train()
    assert sizes == [24 * 60]
