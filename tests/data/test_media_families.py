"""A row trains on the tokens that the model's own processor gives the same conversation at inference."""

import gc
import math
import weakref

import datasets
import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from PIL import Image

from tests.support.tiny_checkpoints import (
    arguments,
    assistant,
    checkpoint,
    image,
    load,
    token_logps,
    user,
)
from tests.support.tiny_families import FAMILIES, family_checkpoint, load_family
from tests.support.trainers import build
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference


PICTURE = image(96, 64)
QUESTION, ANSWERS = "What is in the picture?", ("A cat.", "It is a dog, I think.")
FRAMES = [image(64, 64, seed) for seed in range(8)]


def text(value):
    return {"type": "text", "text": value}


def turns(picture, answer=None):
    parts = [{"type": "image", "image": picture}] if picture else []
    return user([*parts, text(QUESTION)]) + (assistant([text(answer)]) if answer else [])


def at_inference(processor, messages, **kwargs):
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **kwargs)


def trainer_for(task, rows, model, **kwargs):
    model = family_checkpoint(model) if model in (*FAMILIES, "paligemma") else checkpoint(model)
    dataset = Dataset.from_list(rows) if isinstance(rows, list) else rows
    return build(task, dataset, model, **{"max_steps": 1, "max_length": None} | kwargs)


def first_batch(trainer):
    return next(iter(trainer.get_eval_dataloader(trainer.train_dataset)))


def unpadded(batch, key="input_ids"):
    return [row[mask.bool()].tolist() for row, mask in zip(batch[key], batch["attention_mask"], strict=True)]


def pair_row(processor, picture, is_rendered):
    if not is_rendered:
        return {"prompt": user(QUESTION), "chosen": assistant(ANSWERS[0]), "rejected": assistant(ANSWERS[1])}
    wholes = [processor.apply_chat_template(turns(picture, answer)) for answer in ANSWERS]
    cut = wholes[0].index(ANSWERS[0])
    cut -= wholes[0][cut - 1] == " "
    return {"prompt": wholes[0][:cut], "chosen": wholes[0][cut:], "rejected": wholes[1][cut:]}


@pytest.mark.parametrize("pictures", [(None, PICTURE, image(64, 128)), (None,)], ids=["mixed", "text"])
@pytest.mark.parametrize("is_rendered", [False, True], ids=["chat", "rendered"])
@pytest.mark.parametrize("task", ["sft", "dpo"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_loss_are_those_of_inference(family, task, is_rendered, pictures):
    model, processor = load_family(family)
    rows = [pair_row(processor, picture, is_rendered) for picture in pictures]
    if len(pictures) > 1:
        rows = [row | {"image": picture} for row, picture in zip(rows, pictures, strict=True)]
    if task == "sft":
        rows = [
            {"completion" if key == "chosen" else key: row[key] for key in row if key != "rejected"} for row in rows
        ]
    # The tiny checkpoints do not list the end of a turn among their stop tokens
    trainer = trainer_for(task, rows, family, accept_label_findings=["eos_not_trained"] * is_rendered)
    batch = first_batch(trainer)
    expected = [
        at_inference(processor, turns(picture, answer))
        for answer in ANSWERS[: 1 + (task == "dpo")]
        for picture in pictures
    ]
    assert unpadded(batch) == [inputs["input_ids"][0].tolist() for inputs in expected]

    trained = batch["completion_mask"].bool() if task == "dpo" else batch["labels"] != -100
    texts = {processor.decode(ids[mask]) for ids, mask in zip(batch["input_ids"], trained, strict=True)}
    assert len(texts) == len(expected) // len(pictures), "text and image rows part at the same token"
    assert all(QUESTION not in value and any(answer in value for answer in ANSWERS) for value in texts)
    with torch.no_grad():
        logps = [
            token_logps(model, inputs, int(mask.sum())).sum().item()
            for inputs, mask in zip(expected, trained, strict=True)
        ]
    if task == "dpo":
        assert torch.cat(trainer.compute_ref_log_probs(trainer.model, batch)).tolist() == pytest.approx(
            logps, abs=1e-2
        )
    loss = math.log(2) if task == "dpo" else -sum(logps) / trained.sum().item()
    assert trainer.train().training_loss == pytest.approx(loss, abs=2e-3)


@pytest.mark.parametrize("assistant_only", [False, True])
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "llava_next", "smolvlm"])
def test_labels_of_a_conversation_with_images_in_two_turns(family, assistant_only):
    _, processor = load_family(family)
    messages = user("<image>" + QUESTION) + assistant(ANSWERS[0]) + user("<image>" + QUESTION) + assistant(ANSWERS[1])
    pictures = [PICTURE, image(64, 128)]
    trainer = trainer_for(
        "sft", [{"messages": messages, "images": pictures}], family, assistant_only_loss=assistant_only
    )
    batch = first_batch(trainer)
    conversation = turns(pictures[0], ANSWERS[0]) + turns(pictures[1], ANSWERS[1])
    assert (
        unpadded(batch)
        == at_inference(processor, conversation, chat_template=trainer.chat_template)["input_ids"].tolist()
    )
    labels = batch["labels"][batch["labels"] != -100]
    assert trainer.model.config.image_token_id not in labels
    assert all(answer in processor.decode(labels) for answer in ANSWERS)
    assert processor.decode(labels).count(QUESTION) == (0 if assistant_only else 2)


@pytest.mark.parametrize("task", ["sft", "dpo"])
@pytest.mark.parametrize("family", FAMILIES)
def test_exactly_the_rows_without_room_are_dropped(family, task, caplog):
    _, processor = load_family(family)
    pictures = [image(*size) for size in np.random.default_rng(0).integers(33, 260, (12, 2)).tolist()]
    row = pair_row(processor, None, False)
    row = row if task == "dpo" else {"prompt": row["prompt"], "completion": row["chosen"]}
    rows = [row | {"image": picture, "id": index} for index, picture in enumerate([*pictures, None])]
    batch = first_batch(trainer_for(task, rows, family, per_device_eval_batch_size=13))
    trained = batch["completion_mask"] if task == "dpo" else batch["labels"] != -100
    lengths = trained.int().argmax(1)[:13].tolist()
    for limit in (sorted(lengths)[6], sorted(lengths)[6] + 1):
        kept = [index for index, length in enumerate(lengths) if length < limit]
        assert list(trainer_for(task, rows, family, max_length=limit).train_dataset["id"]) == kept
    assert "from its images" in caplog.text


@pytest.mark.parametrize("task", ["sft", "dpo"])
@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl"])
def test_a_text_row_may_mention_an_image_tag(family, task, caplog):
    answers = {"completion": "a"} if task == "sft" else {"chosen": "a", "rejected": "b"}
    rows = [{"prompt": user("Is <image> HTML?"), "image": None}, {"prompt": user("?"), "image": PICTURE}]
    trainer = trainer_for(task, [row | answers for row in rows], family)
    ids = unpadded(first_batch(trainer))[0]
    assert (
        "Is <image> HTML?" in trainer.processing_class.decode(ids) and trainer.model.config.image_token_id not in ids
    )
    assert (
        math.isfinite(trainer.train().training_loss)
        and "Row 0 of the train dataset: it mentions `<image>`" in caplog.text
    )


def test_a_video_column_of_ids_is_not_media(caplog):
    trainer = trainer_for("sft", [{"prompt": "a", "completion": "b", "video": "dQw4w9WgXcQ"}], "llama")
    assert unpadded(first_batch(trainer)) == [load()[1].encode("ab<|im_end|>")]
    assert "`video` holds no files" in caplog.text


def test_a_subclass_of_the_collator_gets_decoded_images():
    class Mirroring(DataCollatorForVisionPreference):
        def torch_call(self, examples):
            return super().torch_call([row | {"image": row["image"].transpose(0)} for row in examples])

    processor = load("qwen2_vl")[1]
    row = pair_row(processor, None, False) | {"image": PICTURE}
    batch = first_batch(trainer_for("dpo", [row], "qwen2_vl", data_collator=Mirroring(processor)))
    expected = processor.image_processor([PICTURE.transpose(0)] * 2, return_tensors="pt")
    assert torch.equal(batch["pixel_values"].cpu(), expected["pixel_values"])


@pytest.mark.parametrize("columns", [("prompt", "completion"), ("question", "answer")])
def test_a_split_dataset_is_not_copied(tmp_path, columns):
    rows = [{columns[0]: f"{index}?", columns[1]: "cat", "image": image(200, 200, index)} for index in range(10)]
    Dataset.from_list(rows).save_to_disk(tmp_path)

    def size():
        return sum(path.stat().st_size for path in tmp_path.rglob("*.arrow"))

    before, train = size(), datasets.load_from_disk(tmp_path).train_test_split(0.2, seed=0)["train"]
    trainer = trainer_for("sft", train, "qwen2_vl")
    assert size() < 1.05 * before
    batch, processor = first_batch(trainer), trainer.processing_class
    assert all(row[columns[0]] in processor.decode(ids) for row, ids in zip(train, unpadded(batch), strict=True))
    assert torch.equal(
        batch["pixel_values"].cpu(),
        processor.image_processor(list(train["image"]), return_tensors="pt")["pixel_values"],
    )


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_a_trainer_is_freed_without_the_garbage_collector(task):
    rows = [{"prompt": "a", "completion": "b"} if task == "sft" else {"prompt": "a", "chosen": "b", "rejected": "c"}]
    gc.disable()
    try:
        trainer = trainer_for(task, rows, "llama", eval_dataset=Dataset.from_list(rows))
        reference = weakref.ref(trainer)
        del trainer
        assert reference() is None
    finally:
        gc.enable()


def test_kto_sees_images_inside_messages(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    row = {"prompt": turns(str(tmp_path / "a.png")), "completion": assistant([text("cat")])}
    trainer = trainer_for("kto", [row | {"label": True}, row | {"label": False}], "qwen2_vl")
    expected = trainer.processing_class.image_processor([PICTURE] * 2, return_tensors="pt")["pixel_values"]
    assert torch.equal(first_batch(trainer)["pixel_values"].cpu(), expected)
    assert trainer.train().training_loss == pytest.approx(0.5, abs=1e-4)


def test_gold_refuses_images_inside_messages():
    from trl.experimental.gold import GOLDConfig, GOLDTrainer

    (model, processor), teacher = load("qwen2_vl"), load("qwen2_vl")[0]
    dataset = Dataset.from_list([{"messages": turns("a.png", "cat")}])
    with pytest.raises(ValueError, match="Row 0 of the train dataset .* never see"):
        GOLDTrainer(model, teacher, GOLDConfig(**arguments()), train_dataset=dataset, processing_class=processor)


def test_paligemma_is_named_as_the_reason():
    with pytest.raises(ValueError, match="PaliGemma reads all"):
        trainer_for("dpo", [{"prompt": "a", "chosen": "b", "rejected": "c", "image": PICTURE}], "paligemma")


def test_only_the_eval_set_has_images():
    row = {"prompt": user(QUESTION), "completion": assistant(ANSWERS[0])}
    model, processor = load_family("gemma3")
    trainer = trainer_for(
        "sft",
        [row],
        "gemma3",
        eval_dataset=Dataset.from_list([row | {"image": PICTURE}]),
        packing=True,
        max_length=512,
    )
    count = len(processor.tokenizer.encode(ANSWERS[0] + "<end_of_turn>\n", add_special_tokens=False))
    expected = -token_logps(model, at_inference(processor, turns(PICTURE, ANSWERS[0])), count).mean().item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-3)


def test_an_image_past_the_limit_names_its_row(tmp_path):
    Image.new("1", (14_000, 14_000)).save(tmp_path / "huge.png")
    with pytest.raises(ValueError, match="Row 0 .*huge.png.* over the limit of 178,956,970 pixels"):
        trainer_for("sft", [{"prompt": "a", "completion": "b", "image": str(tmp_path / "huge.png")}], "qwen2_vl")


def write_video(path, frames=FRAMES, rotation=0):
    """Two frames a second, without loss."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png" if path.suffix == ".mov" else "ffv1", rate=2)
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "rgb24" if path.suffix == ".mov" else "bgr0"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), format="rgb24")))
        container.mux(stream.encode())
    return str(path)


def video_batch(family, part, **kwargs):
    trainer = trainer_for(
        "sft", [{"prompt": user("?"), "completion": "a", "images": None}], family, max_length=None, **kwargs
    )
    batch = trainer.data_collator([{"prompt": user([{"type": "video", **part}]), "completion": assistant("a")}])
    return batch, trainer.processing_class


@pytest.mark.parametrize(
    "is_file, part, options, frames, seconds",
    [
        (False, {}, {}, range(8), ["0.2", "1.2", "2.2", "3.2"]),
        (False, {"fps": 0.5}, {}, range(8), ["1.0", "5.0", "9.0", "13.0"]),
        (False, {}, {"video_fps": 1}, range(8), ["0.5", "2.5", "4.5", "6.5"]),
        (True, {"video_start": 1, "video_end": 2.5}, {}, [2, 3, 4, 5], ["1.2", "2.2"]),
        (True, {"fps": 1}, {}, [0, 2, 5, 7], ["0.5", "3.0"]),
    ],
)
def test_frames_and_their_times(tmp_path, is_file, part, options, frames, seconds):
    source = write_video(tmp_path / "a.mkv") if is_file else FRAMES
    batch, processor = video_batch("qwen3_vl", {"video": source, **part}, **options)
    written = processor.decode(batch["input_ids"][0])
    assert [piece.rpartition("<")[2] for piece in written.split(" seconds>")[:-1]] == seconds
    expected = processor.video_processor(
        [[FRAMES[index] for index in frames]], do_sample_frames=False, return_tensors="pt"
    )
    assert torch.equal(batch["pixel_values_videos"], expected["pixel_values_videos"])
    assert processor.decode(batch["labels"][batch["labels"] != -100]) == "a<|im_end|>\n"


def test_a_phone_video_is_upright(tmp_path):
    frames = [image(96, 64, seed) for seed in range(4)]
    batch, processor = video_batch("qwen3_vl", {"video": write_video(tmp_path / "a.mov", frames, rotation=-90)})
    upright = [frame.rotate(-90, expand=True) for frame in frames]
    expected = processor.video_processor([upright], do_sample_frames=False, return_tensors="pt")
    assert torch.equal(batch["pixel_values_videos"], expected["pixel_values_videos"])


@pytest.mark.parametrize("options, count", [({}, "four"), ({"video_fps": 0.5}, "two")])
def test_smolvlm_samples_a_file_that_stores_no_duration(tmp_path, options, count):
    batch, processor = video_batch("smolvlm", {"video": write_video(tmp_path / "a.mkv")}, **options)
    assert f"series of {count} frames from a 0:00:04" in processor.decode(batch["input_ids"][0])


def test_smolvlm_takes_an_image_row_beside_a_video_row():
    parts = [{"type": "video", "video": FRAMES[:2]}, {"type": "image", "image": PICTURE}]
    rows = [{"prompt": user([part]), "completion": assistant("a")} for part in parts]
    trainer = trainer_for(
        "sft", [{"prompt": user("?"), "completion": "a", "images": None}], "smolvlm", max_length=None
    )
    together, alone = trainer.data_collator(rows), [trainer.data_collator([row]) for row in rows]
    trainer.model.cpu()
    losses = [trainer.model(**batch.copy()).loss.item() for batch in alone]
    assert trainer.model(**together).loss.item() == pytest.approx(sum(losses) / 2, abs=1e-3)


@pytest.mark.parametrize("max_pixels, side", [(448**2, 448), (224**2, 224)])
def test_max_pixels_caps_each_frame(tmp_path, max_pixels, side):
    batch, processor = video_batch("qwen3_vl", {"video": [image(448, 448)] * 16}, max_pixels=max_pixels)
    assert batch["video_grid_thw"].tolist() == [[8, side // 16, side // 16]]
    processor.save_pretrained(tmp_path)
    saved = transformers.AutoProcessor.from_pretrained(tmp_path).video_processor
    assert saved([[image(448, 448)] * 4], do_sample_frames=False)["video_grid_thw"].tolist() == [
        [2, side // 16, side // 16]
    ]
