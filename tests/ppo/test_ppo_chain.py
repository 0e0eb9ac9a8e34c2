"""PPO from paths and files, with a reward model as `RewardTrainer` made it."""

import importlib
import json
import math

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from tests.support.ppo_runs import CHATS, QUESTIONS, length, reward_folder, trainer_for
from tests.support.tiny_checkpoints import (
    EOS,
    arguments,
    assistant,
    chat_prompt,
    checkpoint,
    image,
    load,
    logged,
    token_logps,
    user,
)
from tests.support.trainers import build, trained_weights
from trl import RewardConfig, RewardTrainer


def recorder():
    seen = []

    def record(prompts, completions, completion_ids, **kwargs):
        seen.extend(zip(prompts, completions, completion_ids, strict=True))
        return [0.0] * len(prompts)

    return seen, record


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("kind", ["same", "llama", "deberta-v2"])
def test_the_score_is_what_reward_training_reads(tmp_path, kind, is_chat):
    folder, (seen, record) = reward_folder(kind, tmp_path), recorder()
    rows = CHATS if is_chat else [{"prompt": question} for question in QUESTIONS]
    trainer = trainer_for(rows, reward_model=folder, reward_funcs=record, config={"reward_weights": [2.0, 1.0]})
    trainer.train()

    pairs = Dataset.from_list([{"prompt": prompt, "chosen": answer, "rejected": answer} for prompt, answer, _ in seen])
    reward = RewardTrainer(folder, RewardConfig(**arguments()), train_dataset=pairs)
    model = reward.model.cpu().eval()
    scores = [model(torch.tensor([ids])).logits.item() for ids in reward.train_dataset["chosen_ids"]]
    assert logged(trainer, "objective/scores") == pytest.approx([2 * sum(scores) / 4], abs=1e-3)
    assert (type(trainer.value_model).__name__ == "Critic") == (kind != "same")


def test_rows_of_tokens_need_the_same_vocabulary(tmp_path):
    with pytest.raises(ValueError, match="another vocabulary"):
        trainer_for([{"input_ids": [20, 21]}] * 4, reward_model=reward_folder("llama", tmp_path))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("from_reward", [False, True])
def test_the_default_critic_trains_and_resumes(tmp_path, from_reward, lora):
    def build():
        options = {"peft_config": pytest.importorskip("peft").LoraConfig(target_modules=["v_proj"])} if lora else {}
        options |= {"reward_model": reward_folder("same", tmp_path)} if from_reward else {}
        config = {"max_steps": 2, "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 1}
        return trainer_for(config=config, **options)

    whole = build()
    models = {"critic": whole.value_model, "reward": whole.reward_model or torch.nn.Identity()}
    before = {
        (key, name): weight.clone() for key, model in models.items() for name, weight in model.named_parameters()
    }
    whole.train()
    moved = [
        (key, name) for (key, name), weight in before.items() if not models[key].get_parameter(name).equal(weight)
    ]
    assert {key for key, _ in moved} == {"critic"} and any("score" in name for _, name in moved)
    assert {"lora_" in name for _, name in moved if "score" not in name} == {lora}

    resumed = build()
    resumed.train(f"{whole.args.output_dir}/checkpoint-1")
    assert all(map(torch.equal, resumed.model.parameters(), whole.model.parameters()))


@pytest.mark.parametrize(
    "config", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"generation_kwargs": {"do_sample": False}}]
)
def test_sampling_options(config):
    (seen, record), (model, tokenizer) = recorder(), load()
    trainer_for(reward_funcs=record, config=config | {"temperature": 5.0}).train()
    for prompt, _, ids in seen:
        inputs = tokenizer(chat_prompt(prompt[0]["content"]), add_special_tokens=False, return_tensors="pt")
        assert ids == model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].size(1) :].tolist()


def test_continuous_batching():
    def run(**config):
        seen, record = recorder()
        trainer = trainer_for(reward_funcs=record, config=config | {"use_transformers_continuous_batching": True})
        trainer.train()
        assert trainer.policy_model.dtype == torch.float32
        return seen

    model, tokenizer = load()
    for prompt, _, ids in run(top_k=1):
        inputs = tokenizer(chat_prompt(prompt[0]["content"]), add_special_tokens=False, return_tensors="pt")
        assert ids == model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].size(1) :].tolist()
    first, again = (run(bf16=True, max_steps=2, learning_rate=0.0) for _ in range(2))
    assert first == again and len({tuple(ids) for _, _, ids in first}) > 4


def test_prompts_with_images_reach_the_policy_and_the_critic():
    pictures = [image(84, 56), None, image(seed=1), image(seed=2)]
    rows = [{"prompt": user(f"{index}?"), "image": picture} for index, picture in enumerate(pictures)]
    (seen, record), (model, processor) = recorder(), load("qwen2_vl")
    config = {"top_k": 1, "learning_rate": 0.01, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = trainer_for(rows, checkpoint("qwen2_vl"), config, reward_funcs=[record, length])
    trainer.train()
    for prompt, _, ids in seen:
        picture = pictures[int(prompt[0]["content"][0])]
        parts = [{"type": "image", "image": picture}] * bool(picture) + [
            {"type": "text", "text": prompt[0]["content"]}
        ]
        inputs = processor.apply_chat_template(
            user(parts), add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        output = model.generate(
            **inputs, max_new_tokens=4, suppress_tokens=[model.config.image_token_id, model.config.video_token_id]
        )
        assert ids == output[0, inputs["input_ids"].size(1) :].tolist()
    assert not trainer.value_model.model.visual.patch_embed.proj.weight.cpu().equal(
        model.model.visual.patch_embed.proj.weight
    )


def test_a_rollout_func_whose_foreign_tokens_get_no_loss():
    model, tokenizer = load()
    responses, masks = [[30, 31, 32, 33, 3], [40, 41, 3]], [[1, 0, 0, 1, 1], [1, 1, 0]]

    def rollout(prompts, trainer):
        numbers = [int(prompt) for prompt in prompts]
        return {
            "prompt_ids": [[1, 20 + number] for number in numbers],
            "completion_ids": [responses[number] for number in numbers],
            "env_mask": [masks[number] for number in numbers],
            "logprobs": None,
            "outcome": [1.0 - 2 * number for number in numbers],
        }

    config = {"per_device_train_batch_size": 2, "num_ppo_epochs": 1, "optim": "sgd", "learning_rate": 0.1}
    config |= {"max_grad_norm": 0, "temperature": 1.0, "lam": 0.5}
    options = {"rollout_func": rollout, "reward_funcs": lambda outcome, **_: outcome}
    trainer = trainer_for([{"prompt": "0"}, {"prompt": "1"}], config=config, **options)
    trainer.train()

    # The critic starts at zero, so an advantage is the score, halved for each later token that the policy wrote
    advantages = torch.tensor([0.25, 0.5, 1, -0.5, -1])
    logps = [
        token_logps(model, {"input_ids": [[1, 20 + row, *ids]]}, len(ids))[torch.tensor(masks[row]).bool()]
        for row, ids in enumerate(responses)
    ]
    (-(torch.cat(logps) * (advantages - advantages.mean()) / advantages.std()).mean()).backward()
    for after, before in zip(trainer.policy_model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(after.cpu(), before - 0.1 * before.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_layouts_and_their_other_columns(stream):
    seen = []
    dataset = Dataset.from_list([{"system": "Be short.", "question": "Why?", "answer": "So."}] * 4)
    options = {
        "reward_funcs": lambda prompts, answer, **_: seen.extend(zip(prompts, answer, strict=True)) or [0.0] * 4
    }
    trainer = trainer_for(dataset.to_iterable_dataset() if stream else dataset, **options)
    trainer.train()
    assert seen == [([{"role": "system", "content": "Be short."}, *user("Why?")], "So.")] * 4
    ids = trainer.prompt_collator([trainer.train_dataset[0]])["input_ids"][0]
    assert load()[1].decode(ids) == f"<|im_start|>system\nBe short.{EOS}\n" + chat_prompt("Why?")


def test_what_would_waste_a_run_is_named():
    with pytest.raises(ValueError, match="2 numbers for 1 rewards"):
        trainer_for(config={"reward_weights": [1.0, 2.0]})
    peft = pytest.importorskip("peft")
    frozen = peft.get_peft_model(load()[0], peft.LoraConfig(inference_mode=True))
    with pytest.raises(ValueError, match="is_trainable=True"):
        trainer_for(model=frozen, ref_model=load()[0]).train()


@pytest.mark.parametrize("lora", [False, True])
def test_the_four_commands(tmp_path, monkeypatch, lora):
    if lora:
        pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    files = {
        "chats": [{"messages": user(question) + assistant("Yes.")} for question in QUESTIONS],
        "pairs": [{"question": question, "chosen": "Yes.", "rejected": "Never ever."} for question in QUESTIONS],
        "prompts": CHATS,
    }
    for name, rows in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "run.yaml").write_text(
        "bf16: false\nmax_steps: 2\nlogging_steps: 1\nlearning_rate: 0.01\nreport_to: none\nuse_cpu: true\nper_device_train_batch_size: 4\n"
    )

    def run(command, model, data, output, *args):
        script = importlib.import_module(f"trl.scripts.{command}")
        args = [
            "--config",
            "run.yaml",
            "--model_name_or_path",
            model,
            "--dataset_name",
            f"{data}.jsonl",
            "--output_dir",
            output,
            *args,
        ]
        script.main(*script.make_parser().parse_args_and_config(args))
        return json.loads((tmp_path / output / "checkpoint-2/trainer_state.json").read_text())["log_history"]

    use_peft = ["--use_peft"] * lora
    run("sft", checkpoint(), "chats", "a", *use_peft)
    reward = run("reward", "a", "pairs", "r", *use_peft)
    assert reward[1]["loss"] < reward[0]["loss"]
    assert run("dpo", "a", "pairs", "d", *use_peft)[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert run("kto", "a", "pairs", "k", *use_peft)[0]["loss"] == pytest.approx(0.5, abs=1e-4)
    options = ["--reward_model_path", "r", "--reward_funcs", "think_format_reward", "--response_length", "4"]
    for output, more in (("p", []), ("q", use_peft)):
        kl = [step["objective/kl"] for step in run("ppo", "d", "prompts", output, *options, *more)]
        assert kl[0] == pytest.approx(0, abs=1e-4) and kl[1] != 0
    ids = torch.arange(10, 20)[None]
    results = [AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in ("d", "p", "p/checkpoint-2")]
    assert not torch.allclose(results[0], results[1]) and torch.allclose(results[1], results[2])
    for command in ("grpo", "rloo"):
        more = ["--reward_funcs", "think_format_reward", "--num_generations", "2", "--max_completion_length", "4"]
        assert len(run(command, "a", "pairs", command, *more, *use_peft)) == 2


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, ["answers_unfinished"]),
        ({"missing_eos_penalty": 1.0}, []),
        ({"missing_eos_penalty": 1.0, "reward_funcs": lambda prompts, **_: [1.0] * len(prompts)}, ["no_signal"]),
    ],
)
def test_a_run_that_cannot_learn_says_so(options, expected):
    rewards = {"reward_funcs": lambda prompts, **_: list(range(len(prompts)))}
    trainer = build(
        "ppo", CHATS, max_steps=3, stop_token="eos", generation_kwargs={"suppress_tokens": [3]}, **rewards | options
    )
    trainer.train()
    assert [finding.code for finding in trainer.run_findings] == expected


def test_the_policy_stops_where_it_was_taught_to():
    model, tokenizer = load()
    tokenizer.eos_token, model.generation_config.eos_token_id = "<pad>", [0, 3]
    assert build("ppo", CHATS, model, processing_class=tokenizer, stop_token="eos").stop_token_id == 3


def test_models_that_are_spread_over_devices_stay_there(monkeypatch):
    def move(*args, **kwargs):
        raise AssertionError("a model was moved")

    policy = load()[0]
    policy.hf_device_map = {"model": 0, "lm_head": 1}
    monkeypatch.setattr(torch.nn.Module, "to", move)
    trainer = trainer_for(model=policy, config={"use_cpu": True})
    assert trainer.is_model_parallel and trainer.train().global_step > 0


def test_tokens_are_counted_and_liger_is_named(caplog):
    lengths = []

    def reward(prompts, completion_ids, **kwargs):
        lengths.extend(len("<Why?") + len(ids) for ids in completion_ids)
        return [0.0] * len(prompts)

    options = {"include_num_input_tokens_seen": "non_padding", "use_liger_kernel": True, "max_steps": 2}
    trainer = build("ppo", [{"prompt": "Why?"}] * 4, reward_funcs=reward, **options)
    trainer.train()
    assert logged(trainer, "num_input_tokens_seen") == [sum(lengths[:4]), sum(lengths)]
    assert "does not apply `use_liger_kernel`" in caplog.text


def test_resuming_over_later_checkpoints_with_the_default_critic(tmp_path):
    def run(start=None):
        options = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
        return trained_weights(build("ppo", [{"prompt": "Why?"}] * 4, **options), resume_from_checkpoint=start)

    torch.testing.assert_close(run(), run(str(tmp_path / "checkpoint-1")), atol=1e-5, rtol=0)
