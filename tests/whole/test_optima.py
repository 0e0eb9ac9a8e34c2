"""
Each trainer ends at the optimum of its objective, on a task that is small enough to have a closed form.

The model's hidden state is a one-hot code of the last token, so that its head is a table of logits. Only that is trained.
"""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.support.tiny_checkpoints import EOS, checkpoint, load
from tests.support.trainers import build


TOKENIZER = load()[1]
ID = {token: TOKENIZER.convert_tokens_to_ids(token) for token in [*"?abcdef", EOS]}
BETA = 0.5
ODDS, REWARDS = np.array([0.5, 0.3, 0.2]), np.array([0, 0.5, 1])
ONE_TOKEN = {"?": dict(zip("abc", ODDS, strict=True))}
# Answers of one to three tokens. The last token tells all that came before it, so it is all that a model needs.
LONGER = {
    "?": {EOS: 0.5, "a": 0.3, "b": 0.2},
    "a": {EOS: 0.6, "d": 0.4},
    "b": {EOS: 0.3, "e": 0.7},
    "d": {EOS: 0.5, "f": 0.5},
    "e": {EOS: 0.7, "f": 0.3},
}
TOKEN_REWARDS = {ID[token]: reward for token, reward in {"b": 0.5, "c": 1, "d": -0.5, "e": 0.5, "f": 0.5}.items()}
SGD = {"optim": "sgd", "max_grad_norm": 0, "gradient_checkpointing": False, "check_dataset_labels": False}
SGD |= {"logging_steps": 1000}


def tabular(model):
    model.requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()
    model.model.embed_tokens.weight[list(ID.values()), range(len(ID))] = 1
    model.model.norm.weight += model.config.hidden_size**-0.5
    return model


def policy(table):
    model = tabular(load(num_hidden_layers=1)[0])
    model.lm_head.weight[:, : len(ID)] = -30
    for state, odds in table.items():
        for token, probability in odds.items():
            model.lm_head.weight[ID[token], list(ID).index(state)] = math.log(probability)
    model.lm_head.requires_grad_()
    return model


def scorer():
    model = tabular(AutoModelForSequenceClassification.from_pretrained(checkpoint(num_hidden_layers=1), num_labels=1))
    model.score.requires_grad_()
    return model


def reward(completion_ids, **kwargs):
    return [sum(TOKEN_REWARDS.get(token, 0.0) for token in ids) for ids in completion_ids]


def answers(table, state="?"):
    if state not in table:
        return [[]]
    return [[token, *rest] for token in table[state] for rest in answers(table, token)]


def distribution(model, table=ONE_TOKEN):
    """The probability of each whole answer."""
    with torch.no_grad():
        after = {
            state: model(torch.tensor([[ID[state]]], device=model.device)).logits[0, 0].softmax(0) for state in table
        }
    steps = [zip(["?", *answer], answer, strict=False) for answer in answers(table)]
    return np.array([math.prod(after[state][ID[token]].item() for state, token in path) for path in steps])


def tilted(reference, rewards):
    weights = reference * np.exp(np.array(rewards) / BETA)
    return weights / weights.sum()


def assert_ends_at(name, rows, expected, table=ONE_TOKEN, tolerance=0.02, **options):
    model = policy(table)
    build(name, rows, model, processing_class=TOKENIZER, **SGD | options).train()
    np.testing.assert_allclose(distribution(model.eval(), table), expected, atol=tolerance)


def test_the_closed_form():
    assert tilted(ODDS, REWARDS) == pytest.approx([0.179, 0.292, 0.529], abs=5e-4)


ACCUMULATED = {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize("options", [{}, ACCUMULATED, {"packing": True}, ACCUMULATED | {"max_tokens_per_pass": 3}])
def test_sft_ends_at_the_frequencies_of_its_answers(options):
    rows = [{"input_ids": [ID["?"], ID[token]]} for token in "abbbcccccc"]
    options = {"per_device_train_batch_size": 10, "max_steps": 30, "learning_rate": 3} | options
    assert_ends_at("sft", rows, [0.1, 0.3, 0.6], tolerance=0.005, **options)


WINS = np.round(26 / (1 + np.exp(REWARDS[None] - REWARDS[:, None]))).astype(int)  # of 26, as Bradley and Terry have it
PAIRS = [
    {"prompt_ids": [ID["?"]], "chosen_ids": [ID["abc"[won]]], "rejected_ids": [ID["abc"[lost]]]}
    for won, lost in np.argwhere(~np.eye(3, dtype=bool))
    for _ in range(WINS[won, lost])
]
ON_PAIRS = {"per_device_train_batch_size": len(PAIRS), "max_steps": 15}
HALVES = {"per_device_train_batch_size": len(PAIRS) // 2, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize("options", [{}, HALVES | {"max_tokens_per_pass": 64}, {"precompute_ref_log_probs": True}])
def test_dpo(options):
    assert_ends_at(
        "dpo", PAIRS, tilted(ODDS, REWARDS), tolerance=0.01, beta=BETA, learning_rate=15, **ON_PAIRS | options
    )


def test_ipo_tilts_by_the_share_of_wins():
    expected = tilted(ODDS, WINS.mean(1) / 26)
    assert_ends_at("dpo", PAIRS, expected, tolerance=0.005, beta=BETA, loss_type="ipo", learning_rate=0.5, **ON_PAIRS)


@pytest.mark.parametrize("options", [{}, HALVES | {"max_tokens_per_pass": 64}])
def test_a_reward_model_ends_at_the_differences_of_the_rewards(options):
    model, rows = (
        scorer(),
        [{key: row["prompt_ids"] + row[key] for key in ("chosen_ids", "rejected_ids")} for row in PAIRS],
    )
    build("reward", rows, model, processing_class=TOKENIZER, learning_rate=4, **SGD | ON_PAIRS | options).train()
    scores = model.score.weight[0, 1:4].detach().cpu()
    np.testing.assert_allclose(scores - scores[0], REWARDS, atol=0.03)


PROMPTS = [{"prompt": "?"}] * 256
ONLINE = {"reward_funcs": reward, "beta": BETA, "num_generations": 8, "max_completion_length": 1}
ONLINE |= {"per_device_train_batch_size": 128, "max_steps": 25, "learning_rate": 3}
SPLIT = {"per_device_train_batch_size": 64, "gradient_accumulation_steps": 2, "max_tokens_per_pass": 64}


@pytest.mark.parametrize("options", [{}, SPLIT, {"num_generations": 2}, {"num_iterations": 2}])
def test_rloo(options):
    assert_ends_at("rloo", PROMPTS, tilted(ODDS, REWARDS), **ONLINE | options)


@pytest.mark.parametrize(
    "options", [{}, SPLIT, {"loss_type": "grpo"}, {"loss_type": "dr_grpo"}, {"num_iterations": 2}]
)
def test_grpo_sees_seven_eighths_of_a_reward_since_its_baseline_includes_it(options):
    expected = tilted(ODDS, REWARDS * 7 / 8)
    assert expected == pytest.approx([0.211, 0.304, 0.486], abs=5e-4)
    assert_ends_at("grpo", PROMPTS, expected, scale_rewards="none", **ONLINE | options)


PPO = {"reward_funcs": reward, "kl_coef": BETA, "temperature": 1.0, "stop_token_id": ID[EOS], "num_ppo_epochs": 1}
PPO |= {"per_device_train_batch_size": 128, "local_rollout_forward_batch_size": 128, "vf_coef": 1.0}
PPO |= {"max_steps": 25, "learning_rate": 2}


@pytest.mark.parametrize(
    "table, options",
    [
        (ONE_TOKEN, {"learning_rate": 0.8}),
        (ONE_TOKEN, {"learning_rate": 0.8, "kl_estimator": "k3"}),
        (LONGER, {}),
        (LONGER, {"lam": 0.5, "kl_estimator": "k3"}),
        (LONGER, {"whiten_rewards": True}),
        (
            LONGER,
            {
                "num_ppo_epochs": 2,
                "num_mini_batches": 2,
                "max_steps": 12,
                "per_device_train_batch_size": 64,
                "gradient_accumulation_steps": 2,
            },
        ),
    ],
)
def test_ppo(table, options):
    paths = [[ID[token] for token in answer] for answer in answers(table)]
    expected = tilted(distribution(policy(table), table), reward(paths))
    rows = [{"input_ids": [ID["?"]]}] * 256
    assert_ends_at(
        "ppo", rows, expected, table, value_model=scorer(), response_length=max(map(len, paths)), **PPO | options
    )
