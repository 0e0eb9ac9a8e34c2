import copy
import math

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, GenerationConfig, TrainerCallback

from tests.support.tiny_checkpoints import checkpoint, load, logged, token_logps
from tests.support.trainers import build


pytestmark = pytest.mark.quick


PROMPTS = [[1, 20 + row, *range(60, 60 + row % 3)] for row in range(8)]


def scorer():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1)


def trainer_for(policy=None, reward=None, value=None, prompts=PROMPTS, **kwargs):
    dataset = Dataset.from_dict({"input_ids": prompts})
    options = {"max_steps": 1, "num_ppo_epochs": 1, "learning_rate": 1e-3, "eval_dataset": dataset}
    options |= {"processing_class": load()[1], "reward_model": reward or scorer(), "value_model": value or scorer()}
    return build("ppo", dataset, policy or load()[0], **options | kwargs)


def weights(*models):
    return torch.cat([weight.detach().flatten().cpu() for model in models for weight in model.parameters()])


def greedy(prompt):
    return load()[0].generate(torch.tensor([prompt]), max_new_tokens=4)[0, len(prompt) :].tolist()


def test_the_saved_model_still_stops(tmp_path):
    for stop, expected in [(None, 3), (9, [3, 9])]:
        trainer = trainer_for(stop_token_id=stop)
        trainer.train()
        trainer.save_model(str(tmp_path))
        assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == expected


@pytest.mark.parametrize("passes", [1, 4])
def test_an_update_equals_ppo_written_out_row_by_row(passes):
    reward, rows = scorer(), []

    def record(module, args, kwargs):
        rows.extend(
            ids[mask.bool()].tolist() for ids, mask in zip(kwargs["input_ids"], kwargs["attention_mask"], strict=True)
        )

    reward.model.register_forward_pre_hook(record, with_kwargs=True)
    options = {"per_device_train_batch_size": 8 // passes, "gradient_accumulation_steps": passes, "temperature": 0.1}
    options |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.5, "lam": 1.0, "missing_eos_penalty": 2.0}
    trainer = trainer_for(reward=reward, stop_token_id=greedy(PROMPTS[0])[0], **options)
    trainer.train()

    policy, critic, logps, values, returns = load()[0], scorer(), [], [], []
    for row in rows:
        count = len(row) - len(PROMPTS[row[1] - 20])
        scores = critic.score(critic.model(torch.tensor([row])).last_hidden_state)[0, :, 0]  # it starts as the reward
        logps.append(token_logps(policy, {"input_ids": [row]}, count, temperature=0.1))
        values.append(scores[-count - 1 : -1])
        returns += [scores[-1].item() - 2.0 * (not {trainer.stop_token_id, 3} & set(row[-count:]))] * count
    assert len(set(map(len, logps))) > 1
    logps, errors = torch.cat(logps), torch.tensor(returns) - torch.cat(values)
    advantages = ((errors - errors.mean()) / errors.std()).detach()
    (-(advantages * logps).mean() + 0.1 * errors.square().mean() / 2).backward()
    parameters = [*policy.parameters(), *critic.parameters()]
    assert torch.nn.utils.clip_grad_norm_(parameters, 0.5) > 0.5
    torch.optim.SGD(parameters, 0.1).step()
    torch.testing.assert_close(
        weights(trainer.policy_model, trainer.value_model), weights(policy, critic), atol=2e-5, rtol=0
    )


@pytest.mark.parametrize("kind", ["penalties", "dropout", "bf16", "trained adapter"])
def test_the_first_ratio_is_1_and_the_first_kl_0(kind):
    policy = load(attention_dropout=0.5)[0] if kind == "dropout" else load()[0]
    policy.generation_config.update(repetition_penalty=1.5, do_sample=True, top_k=2, min_p=0.5)
    if kind == "trained adapter":
        peft = pytest.importorskip("peft")
        policy = peft.get_peft_model(policy, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    dtypes = set()
    next(module for name, module in policy.named_modules() if name.endswith("up_proj")).register_forward_hook(
        lambda module, args, output: dtypes.add(output.dtype)
    )
    trainer = trainer_for(policy, bf16=kind == "bf16", gradient_accumulation_steps=2, max_steps=2, learning_rate=1e-2)
    trainer.train()
    assert logged(trainer, "val/ratio") == pytest.approx([1, 1], abs=1e-6)
    assert (
        logged(trainer, "objective/kl")[0] == pytest.approx(0, abs=1e-6)
        and abs(logged(trainer, "objective/kl")[1]) > 1e-4
    )
    assert dtypes == {torch.bfloat16 if kind == "bf16" else torch.float32}


def test_each_minibatch_takes_a_step():
    trainer = trainer_for(
        num_mini_batches=2, num_ppo_epochs=3, max_steps=2, learning_rate=0.0, gradient_accumulation_steps=2
    )
    trainer.train()
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {12}
    assert logged(trainer, "val/ratio") == pytest.approx([1, 1], abs=1e-4)


def test_intervals_epochs_and_a_stop_request(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 6

    options = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3, "save_strategy": "epoch", "max_steps": 9}
    trainer = trainer_for(output_dir=str(tmp_path), callbacks=[Stop()], **options)
    assert trainer.train().global_step == 6
    steps = {
        key: [entry["step"] for entry in trainer.state.log_history if key in entry]
        for key in ("lr", "eval_objective/kl")
    }
    assert steps == {"lr": [2, 4, 6], "eval_objective/kl": [3, 6]}
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [f"checkpoint-{step}" for step in (2, 4, 6)]


def test_evaluate_scores_each_row_once():
    model = scorer()
    scores = [
        model.score(model.model(torch.tensor([row + greedy(row)])).last_hidden_state[0, -1]).item() for row in PROMPTS
    ]
    trainer = trainer_for(per_device_eval_batch_size=3)
    assert trainer.evaluate()["eval_objective/scores"] == pytest.approx(sum(scores) / 8, abs=1e-3)
    assert trainer.evaluate({"a": trainer.eval_dataset.select([0])})["eval_a_objective/scores"] == pytest.approx(
        scores[0], abs=1e-3
    )


@pytest.mark.parametrize("enabled", [False, True])
def test_activation_checkpointing_runs_layers_again(enabled):
    trainer, calls = trainer_for(gradient_checkpointing=enabled), []
    for model in (trainer.policy_model, trainer.value_model):
        model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    trainer.train()
    assert sum(calls) == (4 if enabled else 2)


def test_a_nan_reward_stops_before_the_update():
    reward = scorer()
    reward.model.embed_tokens.weight.data[25] = math.nan
    trainer = trainer_for(reward=reward, per_device_train_batch_size=8)
    with pytest.raises(ValueError, match="Row 5 of the train dataset got a reward of nan"):
        trainer.train()
    assert torch.equal(weights(trainer.policy_model), weights(load()[0]))


def test_a_dataset_smaller_than_a_batch():
    with pytest.raises(ValueError, match="3 rows, fewer than one batch of 4"):
        trainer_for(prompts=PROMPTS[:3])


def test_the_seed_decides_the_run():
    results = []
    for noise, seed in enumerate((1, 1, 2)):
        trainer = trainer_for(seed=seed, max_steps=2, num_ppo_epochs=2, num_mini_batches=2)
        torch.manual_seed(noise)
        trainer.train()
        results.append(weights(trainer.policy_model))
    assert torch.allclose(results[0], results[1], atol=1e-6) and not torch.allclose(results[0], results[2], atol=1e-4)


def test_the_reward_model_is_fixed_even_if_it_is_the_critic():
    shared = scorer()
    before = weights(copy.deepcopy(shared))
    trainer = trainer_for(reward=shared, value=shared)
    trainer.train()
    assert torch.equal(weights(trainer.reward_model), before) and not torch.equal(weights(trainer.value_model), before)
