"""What trl's releases have changed takes effect in the fork, with a budget too."""

import pytest
import torch

from tests.support.tiny_checkpoints import checkpoint, image, load, logged, user
from tests.support.trainers import build, trained_weights


BUDGETS = pytest.mark.parametrize("budget", [None, 64])


@BUDGETS
@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_equal_rewards_move_no_weight(name, budget):
    """The mean of seven equal floats is not that float, and Adam scales any gradient to the full rate."""
    options = {"num_generations": 7, "per_device_train_batch_size": 7, "max_steps": 1, "learning_rate": 1e-2}
    options["reward_funcs"] = lambda completions, **_: [0.7] * len(completions)
    trainer = build(name, [{"prompt": "Why?"}], beta=0.0, max_tokens_per_pass=budget, **options)
    before = torch.cat([weight.detach().flatten() for weight in load()[0].parameters()])
    assert trained_weights(trainer).equal(before)


@BUDGETS
def test_several_eval_sets_have_a_mean_that_chooses_the_best_model(budget):
    rows = [{"prompt": f"Why {'x' * n}?", "chosen": " Yes" + "!" * n, "rejected": " No."} for n in range(4)]
    train = build("dpo", rows).train_dataset.select_columns(list(rows[0]))
    sets = {"one": train.select([0]), "three": train.select([1, 2, 3])}
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 2}
    trainer = build("dpo", rows, eval_dataset=sets, load_best_model_at_end=True, max_tokens_per_pass=budget, **options)
    trainer.train()
    for metric in ("loss", "logps/chosen"):
        parts = zip(logged(trainer, f"eval_one_{metric}"), logged(trainer, f"eval_three_{metric}"), strict=True)
        assert logged(trainer, f"eval_{metric}") == pytest.approx([(one + 3 * three) / 4 for one, three in parts])
    assert trainer.state.best_metric == min(logged(trainer, "eval_loss"))


@BUDGETS
@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_completions_that_were_saved_with_their_pixels_on_trl_1_20_are_trained_on(tmp_path, name, budget):
    model, processor = load("qwen2_vl")
    options = {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 1, "max_steps": 2, "optim": "sgd"}
    options |= {"steps_per_generation": 2, "learning_rate": 1e-2, "max_tokens_per_pass": budget and 128}
    options["generation_kwargs"] = {"suppress_tokens": [model.config.image_token_id, model.config.video_token_id]}
    rows = [{"prompt": user("What?"), "images": [image(56, 56 + 28 * (n % 2), n)]} for n in range(4)]
    unbroken = trained_weights(build(name, rows, checkpoint("qwen2_vl"), **options))

    path = tmp_path / "checkpoint-1/completions_0.pt"
    step, batches = torch.load(path)
    for batch in batches:
        rows_inputs = batch.pop("pixels")
        batch["num_images"] = [len(images) for images in batch.pop("images")]
        for key in ("pixel_values", "image_grid_thw"):
            batch[key] = torch.cat([row[key] for row in rows_inputs])
        ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
        batch["mm_token_type_ids"] = (ids == processor.image_token_id).long()
    torch.save((step, batches), path)
    resumed = build(name, rows, checkpoint("qwen2_vl"), **options)
    torch.testing.assert_close(trained_weights(resumed, resume_from_checkpoint=str(path.parent)), unbroken)
