"""The model sees the image that a row has, where the row has it, and in every command."""

import json
import shutil
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
import torch
from peft import LoraConfig
from PIL import Image
from transformers import AutoProcessor, GenerationMixin

from tests.support.scoring import saying
from tests.support.tiny_checkpoints import EOS, assistant, chat_prompt, checkpoint, image, load, user
from tests.support.tiny_families import family_checkpoint, template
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


@pytest.mark.parametrize("name", ["idefics2", "idefics3", "llava_next", "smolvlm", "smolvlm_v2"])
def test_a_kept_row_trains_the_tokens_that_were_sampled(monkeypatch, name):
    """These templates take only parts. tests/evaluation/test_kept_rows.py has the others."""
    model = str(shutil.copytree(family_checkpoint("smolvlm"), "model"))
    processor = AutoProcessor.from_pretrained(model)
    processor.chat_template = template(name)
    processor.save_pretrained(model)
    sampled = processor.tokenizer.encode(" A door.", add_special_tokens=False)
    saying(monkeypatch, [*sampled, processor.tokenizer.eos_token_id])
    run("generate", ROW | {"image": "door.png"}, "--reward_funcs", "exact_match", "--keep", "best", model=model)
    trainer = build("sft", load_data_file("out.jsonl"), model)
    labels = trainer.data_collator(list(trainer.train_dataset))["labels"]
    assert labels[labels != -100].tolist()[: len(sampled)] == sampled


def test_a_collator_that_leaves_the_answer_out_is_found():
    processor = load("qwen2_vl")[1]

    def collate(rows):
        prompts = [chat_prompt("<|vision_start|><|image_pad|><|vision_end|>" + row["question"]) for row in rows]
        batch = processor(text=prompts, images=[Image.open(row["image"]) for row in rows], return_tensors="pt")
        return {**batch, "labels": batch["input_ids"]}

    row = {"prompt": user(ROW["question"]), "completion": assistant(ROW["answer"]), "image": "door.png"} | ROW
    options = {"data_collator": collate, "remove_unused_columns": False}
    findings = build("sft", [row], checkpoint("qwen2_vl"), **options).check_labels().findings
    assert any(item.code == "content_lost" and "its answer is not among" in item.message for item in findings)


def first_batch(name, row, model=None, **options):
    trainer = build(name, [row], model or checkpoint("qwen2_vl"), **options)
    return trainer.data_collator(list(trainer.train_dataset))


def asking(*parts):
    return {"messages": user([*parts, {"type": "text", "text": ROW["question"]}]) + assistant(ROW["answer"])}


@pytest.mark.parametrize(
    "row",
    [
        asking({"type": "image", "image": "door.png"}) | {"images": ["door.png"]},
        {"messages": user([{"image": "door.png"}, {"text": ROW["question"]}]) + assistant(ROW["answer"])},
        {"image": "door.png", "prompt": "<image>" + ROW["question"], "completion": ROW["answer"]},
        {"image": "door.png", "prompt": ROW["question"], "completion": ROW["answer"]},
    ],
)
def test_other_spellings_give_the_same_batch(row):
    expected, batch = first_batch("sft", ROW | {"image": "door.png"}), first_batch("sft", row)
    torch.testing.assert_close(batch, expected)


def test_plain_pairs_beside_an_image_get_the_chat_template():
    plain = {"image": "door.png", "prompt": "<image>\nWhat is it?", "chosen": "A door.", "rejected": "A cat."}
    chat = plain | {
        "prompt": user(plain["prompt"]),
        "chosen": assistant("A door."),
        "rejected": assistant("A cat."),
    }
    torch.testing.assert_close(first_batch("dpo", plain), first_batch("dpo", chat))


@pytest.mark.parametrize(
    "size, grid",
    [({"max_pixels": 3136}, [1, 4, 4]), ({"resized_height": 56, "resized_width": 112}, [1, 4, 8])],
)
def test_an_image_part_may_have_its_own_size(size, grid):
    assert first_batch("sft", asking({"type": "image", "image": "door.png"} | size))["image_grid_thw"].tolist() == [
        grid
    ]


@pytest.mark.parametrize("box, is_inside", [([600, 620, 880, 888], False), ([150, 155, 220, 222], True)])
def test_a_box_must_lie_in_the_image_that_qwen2_5_vl_sees(box, is_inside):
    image(896, 896).save("door.png")
    row = {"image": "door.png", "question": "Find it.", "chosen": json.dumps({"bbox_2d": box}), "rejected": "No."}
    report = build("dpo", [row], checkpoint("qwen2_5_vl"), max_pixels=50176).check_labels()
    assert [finding.code for finding in report.errors] == ([] if is_inside else ["box_outside"])


def test_a_small_image_is_named_when_it_is_blown_up_and_can_have_a_small_tile(tmp_path):
    row, model = ROW | {"image": image(16, 16)}, family_checkpoint("smolvlm")
    assert [finding.code for finding in build("sft", [row], model).check_labels().findings] == ["image_enlarged"]
    trainer = build("sft", [row], model, max_pixels=256)
    assert not trainer.check_labels().findings
    trainer.train()
    trainer.save_model("small")
    assert first_batch("sft", row, "small")["pixel_values"].shape == (1, 1, 3, 16, 16)
    torch.testing.assert_close(*(first_batch("sft", row, path, max_pixels=64**2) for path in ("small", model)))


def test_a_lora_with_no_targets_gets_the_language_model_of_one_that_peft_does_not_list():
    trainer = build("sft", [ROW | {"image": "door.png"}], family_checkpoint("smolvlm"), peft_config=LoraConfig())
    names = [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]
    assert all("text_model" in name for name in names)
    assert len(names) == 2 * 7 * trainer.model.config.text_config.num_hidden_layers


def test_a_url_is_fetched_once():
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        row = ROW | {"image": f"http://127.0.0.1:{server.server_port}/door.png"}
        build("sft", [row], checkpoint("qwen2_vl"), max_steps=3).train()
        assert pixels(row).equal(pixels(ROW | {"image": "door.png"}))
        server.shutdown()
    assert asked == ["/door.png"]


@pytest.mark.parametrize("said, is_written", [("A cat.", True), ("A door.", False)])
def test_a_pair_can_prefer_the_rows_own_answer(monkeypatch, said, is_written):
    saying(monkeypatch, load("qwen2_vl")[1].tokenizer.encode(said + EOS))
    flags = "--keep pairs --chosen answer --reward_funcs exact_match".split()
    if not is_written:
        with pytest.raises(AssertionError):
            run("generate", ROW | {"image": "door.png"}, *flags)
        return
    pair = run("generate", ROW | {"image": "door.png"}, *flags)
    assert (pair["chosen"], pair["rejected"]) == (assistant("A door."), assistant("A cat."))
    assert (pair["chosen_reward"], pair["rejected_reward"]) == (1, 0)


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_reward_functions_see_the_special_tokens_of_an_answer(monkeypatch, name):
    (model, tokenizer), seen = load(), []
    tokenizer.add_tokens(["<|box|>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer))
    ids = torch.tensor(tokenizer.encode("<|box|>7" + EOS, add_special_tokens=False))
    monkeypatch.setattr(
        GenerationMixin,
        "generate",
        lambda _, input_ids, **k: torch.cat([input_ids, ids.expand(len(input_ids), -1)], 1),
    )

    def reward(completions, **_):
        seen.extend(completions)
        return [0.0] * len(completions)

    build(
        name, [{"prompt": user("Where?")}] * 2, model, processing_class=tokenizer, reward_funcs=reward, max_steps=1
    ).train()
    assert seen == [assistant("<|box|>7")] * 4
