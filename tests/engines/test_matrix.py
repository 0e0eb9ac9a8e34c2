"""Each engine trains the weights that DDP trains, and DDP those of one process."""

import functools
import tempfile

import peft
import pytest
import torch

from tests.engines import cases
from tests.engines.launch import RankError, launch
from tests.support.engine_runs import _ROOT, reward_model, weights
from tests.support.tiny_checkpoints import checkpoint, load


pytest.importorskip("deepspeed")

SHARDED = ["zero2", "zero3", "fsdp2"]
TASKS = [("sft", True), ("dpo", True), ("reward", False), ("ppo", False), ("ppo", True)]
MORE_TASKS = [("kto", False), ("grpo", False)]


@functools.cache
def earlier_adapter():
    torch.manual_seed(0)
    folder = f"{_ROOT.name}/adapter"
    model, tokenizer = load()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(model, config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@functools.cache
def _run(engine, task, has_images, **kwargs):
    return run_anew(engine, task, has_images, **kwargs)


def run(engine, task, has_images=False, **kwargs):
    return _run(engine, task, has_images, **kwargs)


def run_anew(engine, task, has_images=False, model=None, **kwargs):
    output, model = tempfile.mkdtemp(dir=_ROOT.name), model or checkpoint("qwen2_vl" if has_images else "llama")
    kwargs |= {"reward_model": reward_model()} if task == "ppo" else {}
    result = launch(engine, cases.train, task=task, model=model, output=output, has_images=has_images, **kwargs)
    return result | {"output": output}


def assert_same_weights(result, expected):
    ours, theirs = weights(result["output"]), weights(expected["output"])
    assert theirs
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-3)
    early = weights(f"{expected['output']}/checkpoint-1")
    assert max((theirs[key] - early[key]).abs().max() for key in early) > 5e-4, "a step moves them far more than that"


@pytest.mark.parametrize("task, has_images", TASKS[:3])
def test_ddp_equals_one_process(task, has_images):
    single, ddp = run("single", task, has_images, per_device_train_batch_size=2), run("ddp", task, has_images)
    assert_same_weights(ddp, single)
    assert ddp["predictions"] == single["predictions"]


@pytest.mark.parametrize("task, has_images", TASKS + MORE_TASKS)
@pytest.mark.parametrize("engine", SHARDED)
def test_a_sharded_engine_equals_ddp(engine, task, has_images):
    sharded, ddp = run(engine, task, has_images), run("ddp", task, has_images)
    assert_same_weights(sharded, ddp)
    assert sharded["predictions"] == ddp["predictions"]
    key = "eval_objective/scores" if task == "ppo" else "eval_loss"
    assert sharded["metrics"][key] == pytest.approx(ddp["metrics"][key], abs=1e-3)


@pytest.mark.parametrize("task, has_images", TASKS[:4])
@pytest.mark.parametrize("engine", ["ddp", *SHARDED])
def test_a_resumed_run_equals_an_unbroken_one(engine, task, has_images):
    whole = run(engine, task, has_images)
    assert_same_weights(run_anew(engine, task, has_images, resume=f"{whole['output']}/checkpoint-1"), whole)


@pytest.mark.parametrize("engine, every", [("ddp", 1), ("zero3", 1), ("fsdp2", 1), ("fsdp2", 2)])
def test_a_synced_reference_is_resumed(engine, every):
    options = {"sync_ref_model": True, "ref_model_sync_steps": every}
    whole = run_anew(engine, "dpo", **options)
    assert_same_weights(run_anew(engine, "dpo", resume=f"{whole['output']}/checkpoint-1", **options), whole)


@pytest.mark.parametrize("task", ["sft", "dpo", "reward", "ppo"])
def test_qlora(task):
    pytest.importorskip("bitsandbytes")
    ddp = run("ddp", task, qlora=True)
    if task == "ppo":
        assert ddp["log"][0]["objective/kl"] == 0
    else:
        assert_same_weights(ddp, run("single", task, qlora=True, per_device_train_batch_size=2))
    assert_same_weights(run_anew("ddp", task, qlora=True, resume=f"{ddp['output']}/checkpoint-1"), ddp)


@pytest.mark.parametrize("task", ["dpo", "reward", "ppo"])
@pytest.mark.parametrize("engine", SHARDED)
def test_a_new_lora_trains_on_top_of_an_earlier_one(engine, task):
    sharded, ddp = (run(name, task, model=earlier_adapter(), lora=True) for name in (engine, "ddp"))
    assert_same_weights(sharded, ddp)
    earlier, stacked = weights(earlier_adapter()), weights(sharded["output"])
    for key in [key for key in earlier if "lora_A" in key]:
        assert torch.equal(stacked[key][:2], earlier[key])


@pytest.mark.parametrize("engine", ["ddp", *SHARDED])
def test_precomputing_on_a_dataset_in_memory(engine):
    assert_same_weights(run(engine, "dpo", precompute_ref_log_probs=True), run("ddp", "dpo"))


@pytest.mark.parametrize("task", ["sft", "dpo", "reward"])
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_evaluating_before_training(engine, task):
    sharded, ddp = (run(name, task, evaluate_first=True) for name in (engine, "ddp"))
    assert sharded["before"]["eval_loss"] == pytest.approx(ddp["before"]["eval_loss"], abs=1e-3)
    assert_same_weights(sharded, ddp)


@pytest.mark.parametrize("task", ["sft", "dpo", "kto", "grpo", "ppo"])
@pytest.mark.parametrize("engine", ["ddp", *SHARDED])
def test_bf16(engine, task):
    extra = {"deepspeed_config": {"bf16": {"enabled": True}}} if engine.startswith("zero") else {}
    result = run_anew(engine, task, bf16=True, **extra)
    if task in ("grpo", "ppo"):  # rounding changes what is sampled
        assert result["log"][0]["objective/kl" if task == "ppo" else "kl"] == pytest.approx(
            0, abs=1e-3 if task == "grpo" else 1e-6
        )
        return
    start, ours, theirs = (
        torch.cat([value.float().flatten() for _, value in sorted(weights(folder).items())])
        for folder in (checkpoint(), result["output"], run("ddp", task)["output"])
    )
    assert torch.cosine_similarity(ours - start, theirs - start, dim=0) > 0.8


@pytest.mark.parametrize("task, has_images", [("sft", True), ("dpo", False), *MORE_TASKS])
@pytest.mark.parametrize("engine", ["ddp", *SHARDED])
def test_passes(engine, task, has_images):
    """The processes have different numbers of passes, and some rows are over the budget."""
    options = {"gradient_accumulation_steps": 2, "gradient_checkpointing": False}
    budget = 48 if has_images else 34
    cut, whole = (
        run_anew(engine, task, has_images, max_tokens_per_pass=budget, **options),
        run("ddp", task, has_images, **options),
    )
    assert_same_weights(cut, whole)
    assert cut["log"][0]["loss"] == pytest.approx(whole["log"][0]["loss"], abs=1e-3)


@pytest.mark.parametrize("task, has_images", [("sft", True), ("dpo", False), ("ppo", False)])
@pytest.mark.parametrize("engine", ["ddp", *SHARDED])
def test_a_measured_budget(engine, task, has_images):
    assert_same_weights(run_anew(engine, task, has_images, max_tokens_per_pass="auto"), run("ddp", task, has_images))


@pytest.mark.parametrize("engine", ["ddp", *SHARDED])
def test_ppos_passes(engine):
    assert_same_weights(run_anew(engine, "ppo", max_tokens_per_pass=34), run("ddp", "ppo"))


@pytest.mark.parametrize("task", ["sft", "ppo"])
def test_under_ddp_one_process_runs_out_of_memory(task):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "auto_find_batch_size": True}
    assert_same_weights(run_anew("ddp", task, positions=45, **options), run_anew("ddp", task, **options))


@pytest.mark.parametrize("engine", SHARDED)
def test_a_sharded_run_that_runs_out_of_memory_says_what_to_lower(engine):
    with pytest.raises(RankError, match="Set `max_tokens_per_pass` below 500"):
        run_anew(engine, "sft", positions=20, max_tokens_per_pass=500)


def test_fsdp_holds_no_whole_gradient_between_passes():
    options = {"max_tokens_per_pass": 34, "gradient_accumulation_steps": 2, "gradient_checkpointing": False}
    sizes = launch(
        "fsdp2", cases.largest_gradient, model=checkpoint(), output=tempfile.mkdtemp(dir=_ROOT.name), **options
    )
    assert len(sizes) > 2 and max(sizes) == 0


OFFLOAD = {"zero_force_ds_cpu_optimizer": False, "zero_optimization": {"offload_optimizer": {"device": "cpu"}}}


@pytest.mark.parametrize("budget", [None, 48])
@pytest.mark.parametrize("engine", ["zero2", "zero3"])
def test_offloading_keeps_the_towers_update_when_the_last_pass_has_no_image(engine, budget):
    options = {"pictured": (0, 1), "gradient_accumulation_steps": 2}
    offloaded = run_anew(engine, "sft", True, deepspeed_config=OFFLOAD, max_tokens_per_pass=budget, **options)
    assert_same_weights(offloaded, run("ddp", "sft", True, **options))


def test_offloading_keeps_the_update_of_an_expert_that_the_last_pass_leaves_out():
    output = tempfile.mkdtemp(dir=_ROOT.name)
    expected = launch("ddp", cases.train_experts, model=checkpoint(), output=output)
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(
        launch("zero2", cases.train_experts, OFFLOAD, model=checkpoint(), output=output), expected
    )


def test_a_deepspeed_that_would_keep_only_the_last_pass_is_refused():
    options = {"model": checkpoint(), "output": tempfile.mkdtemp(dir=_ROOT.name), "max_tokens_per_pass": 40}
    with pytest.raises(RankError, match="DeepSpeed before 0.19.0 keeps only the last pass"):
        launch("zero2", cases.with_old_deepspeed, OFFLOAD, **options)


def test_fsdp_sends_trained_tokens_to_vllm():
    launch("fsdp2", cases.send_to_vllm, model=checkpoint(), output=tempfile.mkdtemp(dir=_ROOT.name))


def test_any_model_that_passes_its_trial_can_be_sharded():
    model = checkpoint("mixtral", num_local_experts=2)
    assert_same_weights(
        run_anew("fsdp2", "sft", model=model), run_anew("ddp", "sft", model=model, prefix_sharing=False)
    )


@pytest.mark.parametrize("engine", ["ddp", *SHARDED])
def test_the_run_is_watched(engine):
    result = run_anew(engine, "reward", max_steps=4, learning_rate=1e-20, lr_scheduler_type="constant")
    assert result["findings"] == ["eval_in_train", "weights_not_moving"]


@pytest.mark.parametrize("engine", SHARDED)
def test_a_lora_trains_a_new_token(engine):
    options = {"lora": True, "special_tokens": ("Yes",)}
    whole = {} if engine == "zero2" else {"modules_to_save": ("embed_tokens", "lm_head")}
    assert_same_weights(run_anew(engine, "sft", **options), run("ddp", "sft", **options, **whole))


def test_ppo_takes_deepspeeds_optimizer():
    optimizer = {
        "type": "AdamW",
        "params": {"lr": "auto", "betas": "auto", "eps": 1e-3, "weight_decay": "auto", "torch_adam": True},
    }
    result = run_anew("zero2", "ppo", deepspeed_config={"optimizer": optimizer}, adam_epsilon=1e-3)
    assert_same_weights(result, run("ddp", "ppo", optim="adamw_torch", adam_epsilon=1e-3))


def test_ppo_saves_whole_weights_when_zero3_does_not_gather():
    config = {"zero_optimization": {"stage3_gather_16bit_weights_on_model_save": False}}
    assert_same_weights(run_anew("zero3", "ppo", deepspeed_config=config), run("ddp", "ppo"))


def test_ppo_refuses_fsdp1():
    with pytest.raises(RankError, match="PPO needs FSDP2"):
        run("fsdp1", "ppo")


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"deepspeed_config": {"scheduler": {"type": "WarmupLR"}}}, "PPO's schedule counts updates"),
        ({"use_transformers_continuous_batching": True}, "does not go with DeepSpeed"),
    ],
)
def test_what_ppo_refuses_under_deepspeed(options, cause):
    with pytest.raises(RankError, match=cause):
        run_anew("zero2", "ppo", **options)


def test_generating_under_an_engine():
    refusal, failure = launch(
        "zero2", cases.generate_badly, model=checkpoint(), output=tempfile.mkdtemp(dir=_ROOT.name)
    )
    assert "call `train` or `evaluate` before `predict`" in refusal
    assert failure == "out of luck"
