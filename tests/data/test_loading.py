import base64

import pytest
from datasets import Dataset

from tests.support.tiny_checkpoints import image, load, user
from trl.fork.data.media.loading import image_size, load_image
from trl.fork.data.media.rows import split_media
from trl.fork.data.media.scanning import first_media_row


def test_every_form_of_an_image_gives_its_pixels(tmp_path):
    image(40, 30).save(tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()
    for source in (
        str(tmp_path / "a.png"),
        {"bytes": data, "path": None},
        f"data:;base64,{base64.b64encode(data).decode()}",
    ):
        assert load_image(source).tobytes() == image(40, 30).tobytes()
        assert sorted(image_size(source)) == [30, 40]


def test_a_tag_becomes_a_placeholder_where_it_stands():
    processor = load("qwen2_vl")[1]
    row = split_media({"prompt": user("Is <image> red?"), "images": ["a.png"]}, "prompt", processor)
    assert [part["type"] for part in row.content[0]["content"]] == ["text", "image", "text"]
    with pytest.raises(ValueError, match="2 image placeholder"):
        split_media({"prompt": user("<image><image>"), "images": ["a.png"]}, "prompt", processor)


def test_the_first_row_with_media_may_be_a_late_one():
    assert first_media_row(Dataset.from_dict({"images": [[]] * 300 + [["a.png"]]})) == 300
