import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding

from tests.tiny_checkpoints import EOS, IMAGE, arguments, checkpoint, image, load, logged, token_logps
from trl.experimental.ppo import PPOConfig, PPOTrainer


PROMPTS = [[1, 20, 3, 21], [1, 30], [1, 40, 41, 3, 42, 43, 44], [1, 50, 51]]  # 3 is EOS
DATASET = Dataset.from_dict({"input_ids": PROMPTS, "note": list("abcd"), "lengths": [4, 2, 7, 3]})


def scorer():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1)


def config(**kwargs):
    defaults = {"per_device_train_batch_size": 4, "total_episodes": 4, "response_length": 5, "num_ppo_epochs": 1}
    return PPOConfig(**arguments(**defaults | {"num_sample_generations": 0} | kwargs))


def spy(model):
    """Record the rows, unpadded, and the other arguments of each call to a backbone."""
    calls = []

    def hook(module, args, kwargs):
        ids, mask = kwargs["input_ids"], kwargs.get("attention_mask")
        is_whole = mask is not None and mask.shape == ids.shape
        calls.append(
            kwargs
            | {"rows": [row[keep.bool()].tolist() for row, keep in zip(ids, mask, strict=True)] if is_whole else []}
        )

    model.base_model.register_forward_pre_hook(hook, with_kwargs=True)
    return calls


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pad", ["<pad>", EOS, "a"])
def test_any_padding_gives_what_unpadded_rows_give(side, pad):
    (policy, tokenizer), reward = load(), scorer()
    tokenizer.padding_side, tokenizer.pad_token = side, pad
    calls = spy(reward)
    trainer = PPOTrainer(config(temperature=2.0), tokenizer, policy, None, reward, DATASET, scorer())
    trainer.train()

    rows = calls[0]["rows"]
    assert sorted(row[:-5] for row in rows) == sorted(PROMPTS)
    logps = [token_logps(load()[0], {"input_ids": [row]}, 5, temperature=2.0).sum().item() for row in rows]
    scores = [scorer().score(scorer().model(torch.tensor([row])).last_hidden_state[0, -1]).item() for row in rows]
    assert logged(trainer, "objective/entropy") == pytest.approx([-sum(logps) / 4], abs=1e-3)
    assert logged(trainer, "objective/scores") == pytest.approx([sum(scores) / 4], abs=1e-3)
    assert logged(trainer, "objective/kl") == pytest.approx([0], abs=1e-4)


@pytest.mark.parametrize("is_stop", [False, True])
def test_lengths_come_from_the_stop_token_not_the_pad_token(is_stop):
    (policy, tokenizer), reward = load(), scorer()
    greedy = [policy.generate(torch.tensor([row]), max_new_tokens=5)[0, len(row) :].tolist() for row in PROMPTS]
    token = tokenizer.pad_token_id = greedy[0][1]
    calls = spy(reward)
    args = config(temperature=1e-4, stop_token_id=token if is_stop else None)
    PPOTrainer(args, tokenizer, policy, None, reward, DATASET, scorer()).train()
    responses = [ids[: ids.index(token) + 1] if is_stop and token in ids else ids for ids in greedy]
    assert sorted(calls[0]["rows"]) == sorted(a + b for a, b in zip(PROMPTS, responses, strict=True))


def test_the_collators_mask_reaches_every_model():
    (policy, tokenizer), reference, reward, value = load(), load()[0], scorer(), scorer()

    def collator(rows):
        assert rows[0].keys() == {"input_ids", "note", "lengths"}
        batch = DataCollatorWithPadding(tokenizer)([{"input_ids": row["input_ids"]} for row in rows])
        batch["attention_mask"][:, 0] = 0
        return {**batch, "note": [row["note"] for row in rows]}

    spies = [spy(model) for model in (policy, reference, reward, value)]
    PPOTrainer(
        config(num_sample_generations=1), tokenizer, policy, reference, reward, DATASET, value, collator, DATASET
    ).train()
    for calls in spies:
        assert {row[0] for call in calls for row in call["rows"]} == {20, 30, 40, 50}


class VisionScorer(torch.nn.Module):
    base_model_prefix = "base_model"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base_model, self.score = load("qwen2_vl")[0].model, torch.nn.Linear(32, 1)


def test_each_rows_pixels_follow_it_into_every_pass():
    (policy, processor), reward, value = load("qwen2_vl"), VisionScorer(), VisionScorer()
    images = {"a": [image(84, 56)], "b": [], "c": [image(seed=1), image(56, 112)], "d": [image(seed=2)]}

    def encode(notes):
        pictures = [picture for note in notes for picture in images[note]]
        texts = [note + IMAGE * len(images[note]) + "?" for note in notes]
        return processor(text=texts, images=pictures or None, padding=True, return_tensors="pt")

    reward_calls, value_calls = spy(reward), spy(value)
    args = config(
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        local_rollout_forward_batch_size=3,
        temperature=1e-4,
    )
    args.num_ppo_epochs, args.learning_rate = 2, 0.0
    trainer = PPOTrainer(
        args, processor, policy, None, reward, DATASET, value, lambda rows: encode([row["note"] for row in rows])
    )
    trainer.train()

    plain, expected, scores = load("qwen2_vl")[0], [], []
    for note in images:
        inputs = encode([note])
        ids = plain.generate(**inputs, max_new_tokens=5, min_new_tokens=5, suppress_tokens=[262, 263])
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = (ids == 262).int()
        expected.append(ids[0].tolist())
        scores.append(VisionScorer().score(VisionScorer().base_model(**inputs).last_hidden_state[0, -1]).item())
    assert sorted(row for call in reward_calls for row in call["rows"]) == sorted(expected)
    assert logged(trainer, "objective/scores") == pytest.approx([sum(scores) / 4], abs=1e-2)
    for call in value_calls:
        pixels = encode([processor.decode(row[:1]) for row in call["rows"]]).get("pixel_values")
        assert "pixel_values" not in call if pixels is None else torch.equal(call["pixel_values"].cpu(), pixels)


def test_small_eval_sets_and_a_dict_of_them(capsys):
    (policy, tokenizer), reward = load(), scorer()
    sets = {"one": Dataset.from_dict({"input_ids": [tokenizer.encode("[/b]\x1b")]}), "three": DATASET.select(range(3))}
    calls = spy(reward)
    PPOTrainer(config(), tokenizer, policy, None, reward, DATASET, scorer(), eval_dataset=sets).generate_completions()
    assert [row[:-5] for call in calls for row in call["rows"]] == [sets["one"][0]["input_ids"], *PROMPTS[:3]]
    assert "[/b]\\x1b" in capsys.readouterr().out
