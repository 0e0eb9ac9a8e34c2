import base64
import copy
import io
import math

import datasets
import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image

from tests.support.tiny_checkpoints import (
    EOS,
    IMAGE,
    VIDEO,
    VISION_MODELS,
    assistant,
    chat_prompt,
    checkpoint,
    image,
    load,
    text_logp,
    user,
)
from tests.support.trainers import build


PICTURE = image(84, 56)
FRAMES = [image(seed=seed) for seed in range(4)]
ANSWERS = {"chosen": assistant("cat"), "rejected": assistant("a dog")}


def text(value):
    return {"type": "text", "text": value}


def png(picture):
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()


@pytest.fixture
def path(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    return str(tmp_path / "a.png")


def trainer_for(dataset, model_type="qwen2_vl", eval_dataset=None, **kwargs):
    dataset = Dataset.from_list(dataset) if isinstance(dataset, list) else dataset
    return build("dpo", dataset, checkpoint(model_type), eval_dataset=eval_dataset, **{"max_steps": 1} | kwargs)


def assert_scores(trainer, expected, model_type="qwen2_vl", end=f"{EOS}\n", dataset=None):
    """`expected` has the rendered prompt and the media of each row."""
    model, processor = load(model_type)
    batch = next(iter(trainer.get_eval_dataloader(trainer.train_dataset if dataset is None else dataset)))
    scores = trainer.compute_ref_log_probs(trainer.model, batch)
    for actual, answer in zip(scores, ["cat", "a dog"], strict=True):
        plain = [text_logp(model, processor, prompt, answer + end, **media) for prompt, media in expected]
        assert actual.tolist() == pytest.approx(plain, abs=1e-2)


SHAPES = {
    "path in content": lambda path: {"prompt": user([text("A "), {"type": "image", "image": path}, text("?")])},
    "PIL in content": lambda path: {"prompt": user([text("A "), {"type": "image", "image": PICTURE}, text("?")])},
    "image_url": lambda path: {"prompt": user([text("A "), {"type": "image_url", "image_url": path}, text("?")])},
    "data URI": lambda path: {
        "prompt": user(
            [
                text("A "),
                {
                    "type": "image_url",
                    "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png(PICTURE)).decode()}"},
                },
                text("?"),
            ]
        )
    },
    "placeholder": lambda path: {"prompt": user([text("A "), {"type": "image"}, text("?")]), "images": [PICTURE]},
    "tag and bytes": lambda path: {"prompt": user("A <image>?"), "image": png(PICTURE)},
    "dictionary": lambda path: {"prompt": user("A <image>?"), "images": [{"bytes": png(PICTURE), "path": None}]},
    "string answers": lambda path: {"prompt": user("A <image>?"), "image": path, "chosen": "cat", "rejected": "a dog"},
    "implicit prompt": lambda path: (
        {"image": path} | {key: user("A <image>?") + value for key, value in ANSWERS.items()}
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_row_shapes(path, shape):
    rows = [ANSWERS | SHAPES[shape](path)]
    if shape == "PIL in content":  # Arrow cannot hold it
        trainer = trainer_for(datasets.IterableDataset.from_generator(lambda: iter(copy.deepcopy(rows))))
    else:
        trainer = trainer_for(rows)
    assert_scores(trainer, [(chat_prompt(f"A {IMAGE}?"), {"images": [PICTURE]})])

    before = copy.deepcopy(rows)
    first, second = trainer.data_collator(rows), trainer.data_collator(rows)
    assert rows == before and len(first["pixel_values"]) == 2 * 24
    assert all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize("model_type", VISION_MODELS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shape", ["image", "images", "embedded"])
def test_text_rows_mix_with_image_rows(path, shape, stream, model_type):
    plain, pictured = {
        "image": ({"prompt": user("Hi"), "image": None}, {"prompt": user("?"), "image": PICTURE}),
        "images": ({"prompt": user("Hi"), "images": None}, {"prompt": user("?"), "images": [path]}),
        "embedded": ({"prompt": user([text("Hi")])}, {"prompt": user([{"type": "image", "image": path}, text("?")])}),
    }[shape]
    dataset = Dataset.from_list([ANSWERS | row for row in (plain, pictured, plain)])
    trainer = trainer_for(dataset.to_iterable_dataset() if stream else dataset, model_type)
    expected = [(chat_prompt("Hi"), {}), (chat_prompt(f"{IMAGE}?"), {"images": [PICTURE]}), (chat_prompt("Hi"), {})]
    assert_scores(trainer, expected, model_type)
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-4)
    assert not trainer.model.model.visual.patch_embed.proj.weight.equal(
        trainer.ref_model.model.visual.patch_embed.proj.weight
    )


@pytest.mark.parametrize("images_in_training", [False, True])
def test_each_dataset_decides_for_itself(images_in_training):
    plain = Dataset.from_list([ANSWERS | {"prompt": user("Hi")}])
    pictured = Dataset.from_list([ANSWERS | {"prompt": user("Hi"), "images": [PICTURE]}])
    trainer = trainer_for(
        pictured if images_in_training else plain, eval_dataset=plain if images_in_training else None
    )
    model, processor = load("qwen2_vl")
    if images_in_training:
        metrics, expected = trainer.evaluate(), text_logp(model, processor, chat_prompt("Hi"), f"cat{EOS}\n")
    else:
        expected = text_logp(model, processor, chat_prompt(f"{IMAGE}Hi"), f"cat{EOS}\n", images=[PICTURE])
        metrics = trainer.evaluate(pictured)
    assert metrics["eval_logps/chosen"] == pytest.approx(expected, abs=1e-2)


def test_with_no_template_plain_strings_get_eos_and_a_placeholder():
    prompts = [f"{IMAGE}A ", "A <image>", "A "]
    rows = [{"prompt": prompt, "chosen": "cat", "rejected": f"a dog{EOS}", "image": PICTURE} for prompt in prompts]
    expected = [(prompt, {"images": [PICTURE]}) for prompt in (f"{IMAGE}A ", f"A {IMAGE}", f"{IMAGE}A ")]
    processor = load("qwen2_vl")[1]
    processor.chat_template = processor.tokenizer.chat_template = None
    assert_scores(trainer_for(rows, processing_class=processor), expected, end=EOS)


def test_tools_and_template_kwargs_reach_the_template():
    row = {"prompt": user("?"), "image": PICTURE, "tools": '[{"function": {"name": "zoom"}}]'}
    trainer = trainer_for([ANSWERS | row | {"chat_template_kwargs": {"style": "dry"}}])
    assert_scores(trainer, [("Tools: zoom\nStyle: dry\n" + chat_prompt(f"{IMAGE}?"), {"images": [PICTURE]})])


def test_a_text_model_takes_a_chat_prompt_with_string_answers():
    trainer = trainer_for([{"prompt": user("Hi"), "chosen": "cat", "rejected": "a dog"}], "llama")
    assert_scores(trainer, [(chat_prompt("Hi"), {})], "llama")


@pytest.mark.parametrize("model_type", VISION_MODELS)
@pytest.mark.parametrize("shape", ["column", "embedded"])
def test_video_frames_mix_with_images(path, shape, model_type):
    frames = [png(frame) for frame in FRAMES]
    rows = {
        "column": [
            {"prompt": user("?"), "videos": [frames], "image": None},
            {"prompt": user("?"), "videos": None, "image": path},
        ],
        "embedded": [
            {"prompt": user([{"type": "video", "video": frames}, text("?")])},
            {"prompt": user([{"type": "image", "image": path}, text("?")])},
        ],
    }[shape]
    trainer = trainer_for([ANSWERS | row for row in rows], model_type)
    video = {"videos": [FRAMES], "video_metadata": [{"total_num_frames": 4, "fps": 2}]}
    expected = [(chat_prompt(f"{VIDEO}?"), video), (chat_prompt(f"{IMAGE}?"), {"images": [PICTURE]})]
    assert_scores(trainer, expected, model_type)
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("feature", [None, datasets.Video()])
def test_video_file(tmp_path, feature):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / "clip.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=2)  # lossless
        stream.width, stream.height, stream.pix_fmt = 56, 56, "bgr0"
        for frame in FRAMES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), format="rgb24")))
        container.mux(stream.encode())
    dataset = Dataset.from_list([ANSWERS | {"prompt": user("<video>?"), "video": str(tmp_path / "clip.mkv")}])
    trainer = trainer_for(dataset.cast_column("video", feature) if feature else dataset)
    assert_scores(trainer, [(chat_prompt(f"{VIDEO}?"), {"videos": [FRAMES]})])


def test_a_rotated_photo_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    PICTURE.save(tmp_path / "turned.png", exif=exif)
    trainer = trainer_for([ANSWERS | {"prompt": user("?"), "image": str(tmp_path / "turned.png")}])
    assert_scores(trainer, [(chat_prompt(f"{IMAGE}?"), {"images": [PICTURE.rotate(-90, expand=True)]})])


def test_exactly_the_rows_without_room_are_dropped(caplog):
    sizes = [tuple(size) for size in np.random.default_rng(0).integers(30, 330, (40, 2)).tolist()]
    _, processor = load("qwen2_vl")
    lengths = [
        len(processor(text=[chat_prompt(f"{IMAGE}?")], images=[image(*size)])["input_ids"][0]) for size in sizes
    ]
    limit = sorted(lengths)[20]
    rows = [
        ANSWERS | {"prompt": user("?"), "image": png(image(*size)), "id": index} for index, size in enumerate(sizes)
    ]
    kept = [index for index, length in enumerate(lengths) if length < limit]
    assert list(trainer_for(rows, max_length=limit).train_dataset["id"]) == kept
    assert f"rows_dropped in {40 - len(kept)} rows" in caplog.text and "from its images" in caplog.text
    with pytest.raises(ValueError, match="No row of the train dataset is left"):
        trainer_for(rows, max_length=min(lengths))


@pytest.mark.parametrize("as_feature", [False, True])
@pytest.mark.parametrize(
    "content", [None, b"not an image", png(PICTURE)[:200]], ids=["missing", "corrupt", "cut short"]
)
def test_a_bad_file_names_its_row_and_path(path, tmp_path, content, as_feature):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    dataset = Dataset.from_list(
        [ANSWERS | {"prompt": user("?"), "image": file} for file in (path, str(tmp_path / "bad.png"))]
    )
    with pytest.raises(ValueError, match="Row 1 .*bad.png"):
        trainer_for(dataset.cast_column("image", datasets.Image()) if as_feature else dataset).train()


@pytest.mark.parametrize(
    "model_type, change, message",
    [
        ("qwen2_vl", {"images": [PICTURE], "rejected_images": [PICTURE]}, "`rejected_images`"),
        ("qwen2_vl", {"rejected_images": [PICTURE]}, "`rejected_images`"),
        ("qwen2_vl", {"prompt": user("<image><image>"), "images": [PICTURE]}, "2 image placeholder.* for 1"),
        ("qwen2_vl", {"prompt": user([{"type": "image"}])}, "1 image placeholder.* for 0"),
        ("qwen2_vl", {"chosen": assistant([{"type": "image", "image": "a.png"}])}, "in an answer"),
        ("qwen2_vl", {"prompt": user([{"type": "audio", "audio": "a.wav"}])}, "audio"),
        ("llama", {"prompt": user([{"type": "image", "image": "a.png"}])}, "never see"),
        ("llama", {"videos": ["a.mp4"]}, "never see"),
    ],
)
def test_what_is_not_supported_is_refused(model_type, change, message):
    with pytest.raises(ValueError, match=f"Row 0 of the train dataset.*{message}"):
        trainer_for([ANSWERS | {"prompt": user("?")} | change], model_type)
