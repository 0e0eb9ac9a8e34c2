"""GRPO and RLOO get the prompts that the other trainers are taught on."""

import json

import pytest
import torch
from datasets import Dataset

from tests.support.pictures import png
from tests.support.tiny_checkpoints import IMAGE, chat_prompt, checkpoint, image, load, token_logps, user
from tests.support.trainers import build


ONLINE = pytest.mark.parametrize("name", ["grpo", "rloo"])
TOOLS = json.dumps([{"name": "lamp", "parameters": {}}])
SYSTEM = "<|im_start|>system\nBe brief.<|im_end|>\n"
CASES = {
    "own": (
        {"prompt": user("Q?"), "system": "Be brief.", "tools": json.dumps([{"function": {"name": "lamp"}}])},
        {},
        f"Tools: lamp\n{SYSTEM}{chat_prompt('Q?')}",
    ),
    "kwargs": (
        {"prompt": user("Q?"), "chat_template_kwargs": {"style": "dry"}},
        {},
        f"Style: dry\n{chat_prompt('Q?')}",
    ),
    "Alpaca": (
        {"instruction": "Q", "input": "?", "output": "A.", "history": [["a", "b"]]},
        {},
        chat_prompt("a") + "b<|im_end|>\n" + chat_prompt("Q\n?"),
    ),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "A."}], "tools": TOOLS},
        {},
        f"Tools: lamp\n{chat_prompt('Q?')}",
    ),
    "columns": (
        {"frage": "Q?", "tools": ["a note"]},
        {"dataset_columns": {"question": "frage", "tools": None}},
        chat_prompt("Q?"),
    ),
}


def run(name, rows, model=None, **options):
    """Train for a step. Return the trainer, what the reward function got, and the batch that was trained on."""
    seen, batches = {}, []

    def reward(**kwargs):
        seen.update(kwargs)
        return [float(index % 2) for index in range(len(kwargs["prompts"]))]

    trainer = build(name, rows, model, reward_funcs=reward, max_steps=1, learning_rate=0.0, **options)
    compute_loss = trainer.compute_loss
    trainer.compute_loss = lambda model, inputs, **kwargs: (
        batches.append(inputs) or compute_loss(model, inputs, **kwargs)
    )
    trainer.train()
    return trainer, seen, batches


def prompts(trainer, batch):
    return [
        trainer._tokenizer.decode(ids[mask.bool()])
        for ids, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
    ]


@ONLINE
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_prompt_and_the_columns_of_reward_functions(name, case, stream):
    row, options, expected = CASES[case]
    dataset = Dataset.from_list([row] * 2)
    trainer, seen, batches = run(name, dataset.to_iterable_dataset() if stream else dataset, **options)
    trainer.evaluate(dataset)
    assert {text for batch in batches for text in prompts(trainer, batch)} == {expected} and len(batches) == 2
    assert {key: seen[key][0] for key in row if key != "prompt"} == {key: row[key] for key in row if key != "prompt"}
    assert not [key for key in seen if key.startswith("trl_")]


def test_the_trainers_own_tools_and_arguments_are_kept():
    row, _, expected = CASES["own"]
    trainer, _, (batch,) = run("grpo", [row] * 2, chat_template_kwargs={"style": "dry"})
    assert set(prompts(trainer, batch)) == {expected.replace("lamp\n", "lamp\nStyle: dry\n")}


@ONLINE
@pytest.mark.parametrize("kinds", [("image", "image"), ("image", None), ("video", None), ("video", "image")])
def test_media_are_scored_as_the_plain_model_scores_them(name, kinds):
    model, processor = load("qwen2_vl")
    media = {"image": image(), "video": [image(seed=1), image(seed=2)]}
    rows = []
    for length, kind in enumerate(kinds):
        question = f"See {f'<{kind}>' if kind else ''}{'?' * (1 + 5 * length)}"
        row = {"prompt": user(question), "images": [png(media["image"])] * (kind == "image")}
        row["videos"] = [list(map(png, media["video"]))] * (kind == "video")
        rows.append(row | {"chat_template_kwargs": {"style": "x" * (1 + length)}})
    options = {"generation_kwargs": {"suppress_tokens": [model.config.image_token_id, model.config.video_token_id]}}
    options |= {
        "processing_class": processor,
        "beta": 0.1,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
    }
    scored = []
    with pytest.MonkeyPatch.context() as patch:
        import trl

        trainer_class = getattr(trl, f"{name.upper()}Trainer")
        score = trainer_class._get_per_token_logps_and_entropies

        def recording(self, model, input_ids, attention_mask, count, *args, **kwargs):
            result = score(self, model, input_ids, attention_mask, count, *args, **kwargs)
            scored.extend(
                (ids, mask.bool(), logps)
                for ids, mask, logps in zip(input_ids, attention_mask, result[0], strict=True)
            )
            return result

        patch.setattr(trainer_class, "_get_per_token_logps_and_entropies", recording)
        _, seen, _ = run(name, Dataset.from_list(rows), checkpoint("qwen2_vl"), **options)
    assert all(isinstance(item, dict) for images in seen["images"] for item in images) and len(scored) >= 8
    for ids, mask, logps in scored:
        length = processor.decode(ids[mask]).startswith("Style: xx")
        kind, count = kinds[length], int(mask[-len(logps) :].sum())
        placeholder = IMAGE.replace("image", kind) if kind else ""
        text = f"Style: {'x' * (1 + length)}\n" + chat_prompt(f"See {placeholder}{'?' * (1 + 5 * length)}")
        inputs = processor(text=[text], return_tensors="pt", **{f"{kind}s": [media[kind]]} if kind else {})
        assert inputs["input_ids"][0].tolist() == ids[mask][:-count].tolist()
        inputs["input_ids"], inputs["attention_mask"] = ids[mask][None].cpu(), mask[mask][None].long().cpu()
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, count))
        torch.testing.assert_close(logps[:count].cpu(), token_logps(model, inputs, count), atol=1e-3, rtol=1e-3)


@ONLINE
def test_media_that_would_not_be_seen(name):
    with pytest.raises(ValueError, match="Row 0 .*never see"):
        build(name, [{"prompt": user("?"), "images": ["a.png"]}])
    with pytest.raises(ValueError, match="Row 0 .*Video does not go with"):
        build(
            name,
            [{"prompt": user("?"), "videos": ["a.mp4"]}],
            checkpoint("qwen2_vl"),
            use_vllm=True,
        )


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_a_reward_model_sees_the_rows_tools(name):
    from transformers import AutoModelForSequenceClassification

    judge, seen = AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1), []
    judge.register_forward_pre_hook(lambda _, args, kwargs: seen.extend(kwargs["input_ids"]), with_kwargs=True)
    rows = [{"prompt": user("Why?"), "tools": '[{"type": "function", "function": {"name": "zoom"}}]'}] * 2
    trainer = build(name, rows, reward_funcs=judge, max_steps=1)
    trainer.train()
    assert [trainer.processing_class.decode(ids).startswith("Tools: zoom\n") for ids in seen] == [True] * 4
