"""`max_tokens_per_pass` changes which rows are run together, and neither the weights nor the logs."""

import random
from contextlib import nullcontext

import pytest
import torch

import trl
from tests.support.budgets import NAMES, compare, trainer_for, watch
from tests.support.shared_runs import dataset_for, spread
from tests.support.tiny_checkpoints import assistant, checkpoint, image, load, run_two_processes, user
from tests.support.tiny_families import family_checkpoint
from tests.support.trainers import trained_weights


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_text(name, lora):
    assert max(compare(name, lora=lora, budget=135)) <= 135


@pytest.mark.parametrize("name", NAMES[:4])
def test_bf16(name):
    start = trained_weights(trainer_for(name, learning_rate=0.0, max_steps=1))
    exact = trained_weights(trainer_for(name, max_steps=1)) - start
    update = trained_weights(trainer_for(name, max_steps=1, bf16=True, max_tokens_per_pass=150)) - start
    assert (update - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "GRPO"])
def test_images(name):
    assert max(compare(name, has_images=True)) <= 150


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "smolvlm"])
def test_rows_with_no_image_and_with_several(family):
    media = [[image(96, 64), image(64, 64, 1)], [], [image(64, 64, 2)], [image(64, 64, 2)], [], [image(96, 64)]]
    rows = [{"prompt": user(f"{n}?"), "completion": assistant("Cat."), "images": item} for n, item in enumerate(media)]
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6, "max_length": None}
    default, trainer = (
        trainer_for("SFT", rows, family_checkpoint(family), max_tokens_per_pass=budget, **options)
        for budget in (None, 4000)
    )
    torch.testing.assert_close(trained_weights(trainer), trained_weights(default), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "name, options",
    [
        (
            "SFT",
            {"loss_type": "dft", "completion_only_loss": False, "activation_offloading": torch.cuda.is_available()},
        ),
        ("DPO", {"loss_type": ["sft", "ipo"], "f_divergence_type": "forward_kl"}),
        ("DPO", {"use_weighting": True, "learning_rate": 1.0}),
        ("DPO", {"precompute_ref_log_probs": True, "ld_alpha": 0.5, "gradient_checkpointing": True}),
        ("Reward", {"center_rewards_coefficient": 0.1}),
        ("GRPO", {"loss_type": "bnpo", "num_iterations": 2, "steps_per_generation": 6, "max_steps": 4}),
        ("GRPO", {"loss_type": "grpo", "entropy_coef": 0.1, "beta": 0.0, "top_k": 20}),
    ],
)
def test_losses_that_weigh_rows_by_their_micro_batch(name, options):
    assert max(compare(name, **options)) <= 150


@pytest.mark.parametrize("seed", range(6))
def test_each_prefix_is_run_once_a_pass(seed):
    rng = random.Random(seed)
    starts = [rng.choices(range(20, 99), k=rng.randint(5, 20)) for _ in range(3)]
    rows = [{"input_ids": rng.choice(starts) + rng.choices([10, 11], k=rng.randint(1, 5))} for _ in range(12)]
    budget, size = rng.choice([25, 40, 999]), rng.choice([1, 3, 12])
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 12 // size, "max_steps": 1}
    passes = [set()]
    for ids in sorted(row["input_ids"] for row in rows):
        prefixes = {tuple(ids[: end + 1]) for end in range(len(ids))}
        if len(passes[-1] | prefixes) > budget:
            passes.append(set())
        passes[-1] |= prefixes
    assert sorted(compare("SFT", rows, budget=budget, **options)) == sorted(map(len, passes))


def test_a_row_over_the_budget_runs_alone_with_checkpointing():
    rows = [{"input_ids": list(range(start, start + length))} for start, length in [(20, 5), (30, 40), (80, 6)]]
    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1, "max_steps": 1}
    assert compare("SFT", rows, budget=20, lora=True, **options) == [40, 40, 5 + 6]


def test_each_turn():
    rows = [{"messages": [*user(f"{n}?"), *assistant("Yes."), *user("Why?"), *assistant("So.")]} for n in range(6)]
    assert max(compare("SFT", rows, train_each_turn=True)) <= 150


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_group_with_equal_rewards_is_not_run_backward(name):
    def reward(prompts, completion_ids, **kwargs):
        return [
            0.0 if "same" in prompt else score for prompt, score in zip(prompts, spread(completion_ids), strict=True)
        ]

    rows = [{"prompt": "The same reward for each. " * 4}, {"prompt": "Why?"}]
    assert max(compare(name, rows, reward_funcs=reward, beta=0.0, budget=999)) <= len("<Why?") + 3 * 5


@pytest.mark.parametrize(
    "name, options, cause",
    [
        ("DPO", {"loss_type": "aot"}, "loss_type='aot"),
        ("DPO", {"loss_type": "sft", "use_weighting": True}, "use_weighting"),
        ("GRPO", {"top_entropy_quantile": 0.5}, "top_entropy_quantile"),
        ("SFT", {"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ("SFT", {"trainer_class": type("Mine", (trl.SFTTrainer,), {"compute_loss": lambda *_: 0})}, "overridden"),
    ],
)
def test_a_loss_that_depends_on_which_rows_meet_is_refused(name, options, cause):
    with pytest.raises(ValueError, match=f"max_tokens_per_pass` would not be exact.*{cause}"):
        trainer_for(name, max_tokens_per_pass=100, **options)


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "GRPO", "RLOO"])
def test_a_routers_loss_is_refused(name):
    options = {"processing_class": load()[1], "router_aux_loss_coef": 0.1, "max_tokens_per_pass": 100}
    with pytest.raises(ValueError, match="router_aux_loss_coef=0"):
        trainer_for(name, model=checkpoint("mixtral", num_local_experts=2), **options)


def test_a_step_that_cannot_be_cut_runs_as_it_is(caplog):
    def collator(rows):
        ids = torch.tensor([[20, 21, *row["input_ids"]] for row in rows])
        return {"input_ids": ids, "labels": ids, "position_ids": torch.arange(4).repeat(len(ids), 1)}

    assert set(compare("SFT", [{"input_ids": [30 + n, 40]} for n in range(6)], data_collator=collator)) == {2 * 4}
    assert caplog.text.count("micro-batches run whole") == 1


def test_a_model_that_cannot_share_is_still_split(caplog):
    rows = [{"input_ids": list(range(20, 20 + length))} for length in (5, 30, 6, 7, 28, 8)]
    model = checkpoint("lfm2", layer_types=("conv", "full_attention"))
    default = trainer_for("SFT", rows, model, max_steps=1)
    trainer, shapes = trainer_for("SFT", rows, model, max_steps=1, max_tokens_per_pass=40), []
    trainer.model.model.embed_tokens.register_forward_pre_hook(lambda module, args: shapes.append(args[0].shape))
    torch.testing.assert_close(trained_weights(trainer), trained_weights(default), atol=1e-6, rtol=1e-4)
    assert sorted(shapes) == [(1, 28), (1, 30), (4, 8)]
    assert "Passes do not share prefixes" in caplog.text


def test_compiled_layers():
    torch.compiler.reset()
    weights = trained_weights(trainer_for("DPO", max_tokens_per_pass=150, torch_compile_backend="aot_eager"))
    torch.testing.assert_close(weights, trained_weights(trainer_for("DPO")), atol=2e-5, rtol=1e-4)


def test_offloading_starts_anew_for_each_pass():
    entered = []

    class Offloading(nullcontext):
        def __enter__(self):
            entered.append(len(sizes))

    trainer = trainer_for("SFT", max_tokens_per_pass=135, max_steps=1)
    trainer.maybe_activation_offload_context, sizes = Offloading(), watch(trainer)
    trainer.train()
    assert len(sizes) > 1 and set(entered) == set(range(len(sizes)))


def test_a_margin_is_no_obstacle():
    rows = [row | {"margin": number / 2} for number, row in enumerate(dataset_for("Reward", False))]
    assert max(compare("Reward", rows, budget=135)) <= 135


@pytest.mark.parametrize("optim", ["galore_adamw_layerwise", "apollo_adamw_layerwise", "lomo", "adalomo"])
def test_an_optimizer_that_steps_in_the_backward_pass_is_refused(optim):
    with pytest.raises(ValueError, match="steps within each backward pass"):
        trainer_for("SFT", max_tokens_per_pass=100, optim=optim)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_with_no_logging_a_group_with_equal_rewards_is_not_run_at_all(name):
    def reward(prompts, completion_ids, **kwargs):
        return [score * ("same" not in prompt) for prompt, score in zip(prompts, spread(completion_ids), strict=True)]

    rows = [{"prompt": "The same reward for each. " * 4}, {"prompt": "Why?"}]
    options = {"reward_funcs": reward, "beta": 0.0, "max_steps": 1, "logging_strategy": "no"}
    trainer, scored = trainer_for(name, rows, max_tokens_per_pass=999, **options), []
    trainer.model.register_forward_pre_hook(
        lambda module, args, kwargs: scored.append(len(kwargs.get("labels", ()))), with_kwargs=True
    )
    weights, default = trained_weights(trainer), trainer_for(name, rows, **options)
    torch.testing.assert_close(weights, trained_weights(default), atol=1e-6, rtol=1e-4)
    assert sum(scored) == (3 if name == "GRPO" else 6 + 3)  # RLOO first scores what it has sampled
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(0, abs=1e-4)


def test_two_processes():
    run_two_processes(__file__)


if __name__ == "__main__":
    checkpoint()
    uneven = [
        {"prompt": f"{n}" * (60 if n % 4 == 0 else 3), "completion": " a", "label": n % 3 == 0} for n in range(12)
    ]
    for name in ("SFT", "KTO"):
        rows = [row | {"label": row["label"] or name == "SFT"} for row in uneven]
        assert max(compare(name, rows, budget=70, train_sampling_strategy="sequential")) <= 70
