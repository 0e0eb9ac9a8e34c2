"""A run that makes the model worse says so, and a sound one says nothing."""

import numpy as np
import pytest

from tests.support.tiny_checkpoints import assistant, logged
from tests.support.trainers import build
from tests.support.watched_runs import PAIRS, ROWS, codes
from trl.fork.checks.run.harm import RolloutHistory


def trained(name, rows, **options):
    trainer = build(name, rows, **{"per_device_train_batch_size": 4, "gradient_checkpointing": False} | options)
    trainer.train()
    return trainer


@pytest.mark.parametrize("name", ["dpo", "kto"])
@pytest.mark.parametrize("rate, falls", [(1e-4, False), (0.3, True)])
def test_preferred_answers_that_fall(name, rate, falls):
    rows = [row | {"chosen": assistant("It is so, yes"), "rejected": assistant("It is so, yet")} for row in PAIRS]
    trainer = trained(name, rows, learning_rate=rate, max_steps=5)
    first, *later = logged(trainer, "logps/chosen")
    assert (min(later) < 1.25 * first) == falls == ("chosen_falling" in codes(trainer))


@pytest.mark.parametrize(
    "answer, options, remedy",
    [
        ("Yes.", {}, None),
        ("Q" * 30, {}, "was not saved"),
        ("Q" * 30, {"save_strategy": "steps", "save_steps": 1}, "checkpoint-1."),
        ("Q" * 30, {"save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}, None),
    ],
)
def test_a_held_out_loss_that_ends_above_its_best(answer, options, remedy):
    held = build("sft", [{"prompt": "Why?", "completion": answer}]).train_dataset
    rows = [{"prompt": row["messages"][0]["content"], "completion": "Yes."} for row in ROWS["sft"]]
    options |= {"eval_dataset": held, "eval_strategy": "steps", "eval_steps": 1}
    found = trained("sft", rows, learning_rate=0.03, max_steps=6, **options).run_findings
    assert [remedy in finding.message for finding in found] == [True] * bool(remedy)


@pytest.mark.parametrize("options", [{}, {"num_iterations": 2, "max_steps": 24, "logging_steps": 10}])
def test_a_reward_that_collapses(options):
    calls = []

    def reward(prompts, **kwargs):
        calls.append(None)
        return [(len(calls) <= 6) + 0.1 * (at % 2) for at in range(len(prompts))]

    trainer = trained("grpo", [{"prompt": "Hi"}] * 2, reward_funcs=reward, **{"max_steps": 12} | options)
    (finding,) = trainer.run_findings
    assert finding.code == "reward_collapsed" and "was 1.05" in finding.message


@pytest.mark.parametrize("rate, runs_away", [(1e-4, False), (0.2, True)])
def test_a_kl_that_runs_away(rate, runs_away):
    trainer = trained("rloo", [{"prompt": "Hi"}] * 2, learning_rate=rate, beta=1e-4, max_steps=6)
    assert (np.median(logged(trainer, "kl")[1:]) > 1) == runs_away == ("kl_runaway" in codes(trainer))


@pytest.mark.parametrize("prompts, share", [(4, 0.5), (16, 0.1), (16, 0.8), (128, 0.5)])
def test_the_noise_of_a_long_steady_run_is_no_collapse(prompts, share):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(10):
        history = RolloutHistory()
        rewards = (rng.binomial(prompts, share, 500) / prompts).tolist()
        alarms += any(list(history.add(reward, None, step)) for step, reward in enumerate(rewards))
    assert alarms == 0
