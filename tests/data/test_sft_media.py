import copy

import pytest
from datasets import Dataset

from tests.support.tiny_checkpoints import EOS, IMAGE, assistant, chat_prompt, checkpoint, image, load, text_logp, user
from tests.support.trainers import build


@pytest.fixture
def path(tmp_path):
    image(84, 56).save(tmp_path / "a.png")
    return str(tmp_path / "a.png")


def trainer_for(dataset, model_type="qwen2_vl", **kwargs):
    dataset = Dataset.from_list(dataset) if isinstance(dataset, list) else dataset
    return build("sft", dataset, checkpoint(model_type), max_steps=1, **kwargs)


def text(value):
    return {"type": "text", "text": value}


@pytest.mark.parametrize("shape", ["embedded", "image_url", "tag", "plain"])
def test_pixels_arrive_and_text_rows_mix_in(path, shape):
    prompts = {
        "embedded": [
            {"prompt": user([text("Hi")])},
            {"prompt": user([text("See "), {"type": "image", "image": path}])},
        ],
        "image_url": [
            {"prompt": user([text("Hi")])},
            {"prompt": user([text("See "), {"type": "image_url", "image_url": {"url": path}}])},
        ],
        "tag": [{"prompt": user("Hi"), "image": None}, {"prompt": user("See <image>"), "image": path}],
        "plain": [{"prompt": "Hi", "images": None}, {"prompt": "See <image>", "images": [path]}],
    }[shape]
    is_chat = shape != "plain"
    trainer = trainer_for([row | {"completion": assistant("cat") if is_chat else "cat"} for row in prompts])
    loss = trainer.train().training_loss

    model, processor = load("qwen2_vl")
    wrap, answer, count = (chat_prompt, f"cat{EOS}\n", 10) if is_chat else (str, f"cat{EOS}", 9)
    total = text_logp(model, processor, wrap("Hi"), answer)
    total += text_logp(model, processor, chat_prompt(f"See {IMAGE}"), f"cat{EOS}\n", images=[image(84, 56)])
    assert loss == pytest.approx(-total / count, abs=2e-3)
    assert not trainer.model.model.visual.patch_embed.proj.weight.cpu().equal(
        model.model.visual.patch_embed.proj.weight
    )


def test_messages_rows_are_not_modified(path):
    rows = [{"messages": user([{"type": "image", "path": path}, text("?")]) + assistant([text("cat")])}]
    before = copy.deepcopy(rows)
    assert trainer_for(rows).data_collator(rows)["image_grid_thw"].tolist() == [[1, 4, 6]]
    assert rows == before


def test_a_missing_file_names_its_row(path):
    rows = [{"prompt": user("?"), "completion": assistant("cat"), "image": file} for file in (path, "gone.png")]
    with pytest.raises(ValueError, match="Row 1 .*gone.png"):
        trainer_for(rows).train()


def test_images_that_would_be_dropped_are_refused(path):
    plain = {"prompt": user([text("Hi")]), "completion": assistant("cat")}
    pictured = plain | {"prompt": user([{"type": "image", "image": path}])}
    with pytest.raises(ValueError, match="Row 1 of the train dataset .* never see"):
        trainer_for([plain, pictured], "llama")
    late = Dataset.from_list([plain] * 150 + [pictured]).to_iterable_dataset()
    with pytest.raises(ValueError, match="Row 150 of the train dataset"):
        list(trainer_for(late, packing=True).train_dataset)


def test_a_late_image_of_a_stream_arrives(path):
    plain = {"prompt": user([text("Hi")]), "completion": assistant("cat")}
    late = Dataset.from_list([plain] * 150 + [plain | {"prompt": user([{"type": "image", "image": path}])}])
    *_, last = trainer_for(late.to_iterable_dataset()).get_train_dataloader()
    assert last["image_grid_thw"].tolist() == [[1, 4, 6]]
