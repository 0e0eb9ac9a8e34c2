import math

import pytest
import torch
from datasets import Dataset

from tests.support.tiny_checkpoints import (
    EOS,
    IMAGE,
    VISION_MODELS,
    arguments,
    assistant,
    chat_prompt,
    checkpoint,
    image,
    load,
    logged,
    text_logp,
    token_logps,
    user,
)
from trl import DPOConfig, DPOTrainer


SKIP = {"skip_prepare_dataset": True}
ROWS = [
    {"question": "What is it?", "good": "A cat.", "bad": "No idea, sorry.", "size": [56, 84]},
    {"question": "And this one here?", "good": "A large dog.", "bad": "Hm.", "size": [112, 56]},
]
TOKENS = [
    {"prompt_ids": [10, 11, 12], "chosen_ids": [20, 21], "rejected_ids": [30]},
    {"prompt_ids": [13], "chosen_ids": [22], "rejected_ids": [31, 32, 33]},
]


class Collator:
    def __init__(self, processor):
        self.processor, self.seen = processor, []

    def __call__(self, rows):
        self.seen += rows
        answers = [row[key] for key in ("good", "bad") for row in rows]
        texts = [IMAGE + row["question"] + answer for row, answer in zip(rows * 2, answers, strict=True)]
        images = [image(*row["size"]) for row in rows] * 2
        batch = self.processor(text=texts, images=images, padding=True, return_tensors="pt")
        remaining = batch["attention_mask"].flip(1).cumsum(1).flip(1)
        lengths = torch.tensor([len(answer) for answer in answers])
        return {**batch, "completion_mask": batch["attention_mask"] * (remaining <= lengths[:, None])}


class TorchRows(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index]


@pytest.mark.parametrize("model_type", VISION_MODELS)
@pytest.mark.parametrize("dataset", [Dataset.from_list(ROWS), TorchRows()], ids=["datasets", "torch"])
def test_rows_reach_the_collator_and_pixels_reach_both_models(model_type, dataset):
    model, processor = load(model_type)
    collator = Collator(processor)
    args = DPOConfig(**arguments(dataset_kwargs=SKIP, max_steps=1))
    trainer = DPOTrainer(checkpoint(model_type), args=args, data_collator=collator, train_dataset=dataset)
    metrics = trainer.evaluate(dataset)
    assert collator.seen == ROWS
    trainer.train()
    assert len(collator.seen) > 2 and all(row in ROWS for row in collator.seen)
    for key, column in [("chosen", "good"), ("rejected", "bad")]:
        logps = [
            text_logp(model, processor, IMAGE + r["question"], r[column], images=[image(*r["size"])]) for r in ROWS
        ]
        assert metrics[f"eval_logps/{key}"] == pytest.approx(sum(logps) / 2, abs=1e-2)
        assert logged(trainer, f"logps/{key}") == pytest.approx([sum(logps) / 2], abs=1e-2)
        assert metrics[f"eval_rewards/{key}"] == pytest.approx(0, abs=1e-4)  # the reference saw the same


@pytest.mark.parametrize(
    "change, message",
    [
        ({"completion_mask": None}, "lacks `completion_mask`"),
        ({"attention_mask": torch.ones(2, 9)}, "shapes"),
        (dict.fromkeys(["input_ids", "attention_mask", "completion_mask"], torch.ones(3, 4).long()), "shapes"),
        ({"attention_mask": torch.zeros(2, 4)}, "padding"),
        ({"labels": torch.ones(2, 4).long()}, "`labels`"),
    ],
)
def test_a_bad_batch_gets_the_contract(change, message):
    batch = dict.fromkeys(["input_ids", "attention_mask", "completion_mask"], torch.ones(2, 4).long()) | change
    trainer = DPOTrainer(
        checkpoint(),
        args=DPOConfig(**arguments(dataset_kwargs=SKIP)),
        data_collator=lambda rows: {key: value for key, value in batch.items() if value is not None},
        train_dataset=TorchRows(),
    )
    with pytest.raises(ValueError, match=f"{message}.*`input_ids`, `attention_mask` and `completion_mask`"):
        trainer.train()


@pytest.mark.parametrize("dataset_kwargs", [None, SKIP])
def test_pretokenized_rows(dataset_kwargs):
    dataset = Dataset.from_list(TOKENS)
    args = DPOConfig(**arguments(dataset_kwargs=dataset_kwargs, max_steps=1))
    trainer = DPOTrainer(checkpoint(), args=args, train_dataset=dataset)
    model, _ = load()
    logps = [
        token_logps(model, {"input_ids": [row["prompt_ids"] + row["rejected_ids"]]}, len(row["rejected_ids"])).sum()
        for row in TOKENS
    ]
    assert trainer.evaluate(dataset)["eval_logps/rejected"] == pytest.approx(sum(logps).item() / 2, abs=1e-3)
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize(
    "dataset_kwargs, message", [({"skip_prepare": True}, "skip_prepare_dataset"), (SKIP, "pass a `data_collator`")]
)
def test_unusable_settings_are_refused(dataset_kwargs, message):
    with pytest.raises(ValueError, match=message):
        args = DPOConfig(**arguments(dataset_kwargs=dataset_kwargs))
        DPOTrainer(checkpoint(), args=args, train_dataset=Dataset.from_list(ROWS))


@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_default_collator_delivers_every_patch(model_type):
    images = [[image(56, 84)], [image(112, 56, seed=1), image(84, 84, seed=2)]]
    rows = [
        {
            "images": pictures,
            "prompt": user(r["question"]),
            "chosen": assistant(r["good"]),
            "rejected": assistant(r["bad"]),
        }
        for r, pictures in zip(ROWS, images, strict=True)
    ]
    dataset = Dataset.from_list(rows)
    trainer = DPOTrainer(
        checkpoint(model_type), args=DPOConfig(**arguments()), train_dataset=dataset, eval_dataset=dataset
    )
    batch = next(iter(trainer.get_eval_dataloader()))
    assert batch["image_grid_thw"].tolist() == [[1, 6, 4], [1, 4, 8], [1, 6, 6]] * 2
    assert len(batch["pixel_values"]) == (24 + 32 + 36) * 2

    model, processor = load(model_type)
    expected = [
        text_logp(
            model,
            processor,
            chat_prompt(IMAGE * len(pictures) + r["question"]),
            f"{r['good']}{EOS}\n",
            images=pictures,
        )
        for r, pictures in zip(ROWS, images, strict=True)
    ]
    assert trainer.compute_ref_log_probs(trainer.model, batch)[0].tolist() == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("is_list", [True, False])
def test_a_collator_that_returns_a_list_or_drops_the_precomputed_reference(is_list):
    def collate(rows):
        ids = torch.tensor([[10, 11, 20]] * len(rows) + [[10, 11, 30]] * len(rows))
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "completion_mask": (ids > 11).long()}
        return list(batch.values()) if is_list else batch

    args = DPOConfig(**arguments(dataset_kwargs=SKIP, precompute_ref_log_probs=not is_list, max_steps=1))
    with pytest.raises(ValueError, match="returned a `list`" if is_list else "must also return the rows'"):
        DPOTrainer(checkpoint(), None, args, collate, Dataset.from_list(TOKENS)).train()
