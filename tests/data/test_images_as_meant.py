"""The model sees the image that a row has, where the row has it, and in every command."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, GenerationMixin

from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, image, load, user
from tests.support.tiny_families import family_checkpoint
from tests.support.trainers import build, texts
from trl.cli import main
from trl.data_files import load_data_file


ROW = {"question": "What is it?", "answer": "A door."}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image(224, 224).save("door.png")


def pixels(row, model=None, **options):
    trainer = build("sft", [row], model or checkpoint("qwen2_vl"), **options)
    return trainer.data_collator(list(trainer.train_dataset))["pixel_values"]


def run(command, row, *flags, model=None):
    Path("rows.jsonl").write_text(json.dumps(row))
    flags += ("--dataset_name", "rows.jsonl", "--overwrite", "--generation_kwargs", '{"max_new_tokens": 40}')
    flags += ("--output_dir", "out") if command == "evaluate" else ("--output_file", "out.jsonl")
    assert main([command, "--model_name_or_path", model or checkpoint("qwen2_vl"), *flags]) == 0
    return json.loads(Path("out/metrics.json" if command == "evaluate" else "out.jsonl").read_text())


def saying(monkeypatch, ids):
    def generate(self, input_ids, **kwargs):
        return torch.cat([input_ids, torch.tensor([ids], device=input_ids.device)], dim=1)

    monkeypatch.setattr(GenerationMixin, "generate", generate)


@pytest.mark.parametrize("name", ["file_name", "image_path"])
def test_a_column_of_images_is_read_under_any_name(name):
    assert pixels(ROW | {name: "door.png"}).equal(pixels(ROW | {"image": "door.png"}))
    losses = [
        run("evaluate", ROW | more)["metrics"]["loss"] for more in ({name: "door.png"}, {"image": "door.png"}, {})
    ]
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize(
    "row, message",
    [
        (ROW | {"left": "door.png", "right": "door.png"}, "all hold images"),
        (ROW | {"question": "<img>door.png</img> What is it?"}, "`<img>` tags"),
        ({"messages": user([{"type": "image", "image": "door.png", "max_pixels": 3136}]) + assistant("A")}, "its own"),
    ],
)
def test_what_would_be_passed_over_stops_the_run(row, message):
    with pytest.raises(ValueError, match=message):
        build("sft", [row], checkpoint("qwen2_vl")).train()


def test_a_tag_in_a_tools_turn_stays_there():
    messages = [*user("Look."), *assistant("Calling."), {"role": "tool", "content": "<image>"}, *assistant("A door.")]
    ((text, _),) = texts(build("sft", [{"messages": messages, "images": ["door.png"]}], checkpoint("qwen2_vl")))
    assert text.index("Calling.") < text.index("<|vision_start|>") < text.index("A door.")


@pytest.mark.parametrize("name, scale, kind", [("deep.png", 257, np.uint16), ("float.tiff", 1 / 255, np.float32)])
def test_an_image_of_more_than_8_bits(name, scale, kind):
    grey = np.asarray(image().convert("L"))
    Image.fromarray(grey).save("grey.png")
    Image.fromarray((grey.astype(float) * scale).astype(kind)).save(name)
    assert pixels(ROW | {"image": name}).equal(pixels(ROW | {"image": "grey.png"}))


def test_a_baseline_sees_the_same_pixels_and_a_later_stage_may_see_more():
    row = ROW | {"image": "door.png"}
    build("sft", [row], checkpoint("qwen2_vl"), max_pixels=56**2).save_model("small")
    losses = []
    for flags in ([], ["--max_pixels", str(112**2)]):
        summary = run("evaluate", row, "--baseline", checkpoint("qwen2_vl"), *flags, model="small")
        assert summary["difference"]["loss"]["value"] == 0
        losses.append(summary["metrics"]["loss"])
    assert losses[0] != losses[1]
    assert [len(pixels(row, "small", max_pixels=size)) for size in (None, 112**2)] == [4 * 4, 8 * 8]


def test_special_tokens_inside_an_answer_are_its_text(monkeypatch):
    model, tokenizer = load()
    tokenizer.add_tokens(["<|box_start|>", "<|box_end|>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained("boxes"), tokenizer.save_pretrained("boxes")
    box = "<|box_start|>(1,2)<|box_end|>"
    saying(monkeypatch, tokenizer.encode(box + EOS, add_special_tokens=False))
    assert run("evaluate", ROW | {"answer": box}, model="boxes")["metrics"]["exact_match"] == 1
    line = run("generate", ROW | {"answer": box}, "--reward_funcs", "exact_match", "--keep", "best", model="boxes")
    assert (line["completion"], line["completion_reward"]) == (assistant(box), 1)


def test_a_kept_row_trains_the_tokens_that_were_sampled(monkeypatch):
    model, tokenizer = (
        family_checkpoint("smolvlm"),
        AutoProcessor.from_pretrained(family_checkpoint("smolvlm")).tokenizer,
    )
    sampled = tokenizer.encode(f" A door.{tokenizer.eos_token}", add_special_tokens=False)
    saying(monkeypatch, sampled)
    run("generate", ROW | {"image": "door.png"}, "--reward_funcs", "exact_match", "--keep", "best", model=model)
    trainer = build("sft", load_data_file("out.jsonl"), model)
    labels = trainer.data_collator(list(trainer.train_dataset))["labels"]
    assert labels[labels != -100].tolist()[: len(sampled)] == sampled
