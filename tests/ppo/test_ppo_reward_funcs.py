import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from tests.support.tiny_checkpoints import assistant, chat_prompt, checkpoint, load, logged, user
from tests.support.trainers import build


QUESTIONS = ["Why?", "Hi", "Name a colour.", "Where?"]


def scorer():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1)


def trainer_for(reward_funcs, prompts=QUESTIONS, reward_model=None, **kwargs):
    dataset = Dataset.from_dict({"prompt": prompts, "bonus": range(len(prompts))})
    policy, tokenizer = load()
    models = {"processing_class": tokenizer, "reward_model": reward_model, "value_model": scorer()}
    return build("ppo", dataset, policy, reward_funcs=reward_funcs, **models, **{"max_steps": 1} | kwargs)


@pytest.mark.parametrize("chat", [False, True])
def test_functions_get_what_grpo_gives_them(chat):
    seen = {}

    def record(prompts, completions, completion_ids, bonus, trainer_state, **kwargs):
        seen.update(zip(bonus, zip(prompts, completions, completion_ids, strict=True), strict=True))
        return bonus

    prompts = [user(question) if chat else question for question in QUESTIONS]
    trainer_for(record, prompts, temperature=1e-4).train()
    model, tokenizer = load()
    for index, question in enumerate(QUESTIONS):
        inputs = tokenizer(
            chat_prompt(question) if chat else question, add_special_tokens=not chat, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=4)[0, -4:].tolist()
        text = tokenizer.decode(ids, skip_special_tokens=True)
        assert seen[index] == (prompts[index], assistant(text) if chat else text, ids)


def test_the_score_is_the_sum():
    async def odd(bonus, log_metric, **kwargs):
        log_metric("mine", 7)
        return [10.0 if value % 2 else None for value in bonus]

    alone, both = (
        trainer_for(None, reward_model=scorer()),
        trainer_for([lambda bonus, **_: bonus, odd], reward_model=scorer()),
    )
    alone.train()
    both.train()
    assert logged(both, "objective/scores")[0] == pytest.approx(
        logged(alone, "objective/scores")[0] + 1.5 + 5, abs=1e-4
    )
    assert (logged(both, "rewards/odd/mean"), logged(both, "mine")) == ([10], [7])


def test_the_reward_rises():
    def ascii_share(completions, **kwargs):
        return [sum(character.isascii() for character in text) / 4 for text in completions]

    trainer = trainer_for(
        ascii_share, QUESTIONS * 16, per_device_train_batch_size=64, max_steps=20, learning_rate=3e-3
    )
    trainer.train()
    scores = logged(trainer, "objective/scores")
    assert sum(scores[-8:]) / 8 > sum(scores[:4]) / 4 + 0.15


@pytest.mark.parametrize(
    "reward_funcs, prompts, message",
    [
        (None, QUESTIONS, "no reward"),
        (lambda **_: [1.0], QUESTIONS, "for 4 completions"),
        (lambda bonus, **_: [float("nan") if value == 2 else 0.0 for value in bonus], QUESTIONS, "Row 2 of the train"),
        (lambda bonus, **_: [None if value == 1 else 0.0 for value in bonus], QUESTIONS, "Row 1 of the train"),
        (lambda bonus, **_: bonus, ["a", "b", "c", ""], "Row 3 of the train dataset: it has an empty `prompt`"),
        (lambda bonus, **_: bonus, [user([{"type": "image", "image": "a.png"}])] * 4, "Row 0 .* never see"),
    ],
)
def test_bad_input_is_named(reward_funcs, prompts, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(reward_funcs, prompts).train()
