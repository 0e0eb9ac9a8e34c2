import pytest
from datasets import Dataset

from tests.support.reading import read
from tests.support.tiny_checkpoints import assistant, user


ASK, DONE = user("Light it."), assistant("Done.")


def turn(role, *parts):
    return {"role": role, "content": list(parts)}


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": "Done."}],
        [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "Done."}],
        [{"text": "Hm.", "thought": True}, {"text": "Done."}],
    ],
)
def test_reasoning_parts(parts):
    rows = Dataset.from_list([{"messages": [*ASK, turn("assistant", *parts)]}], on_mixed_types="use_json")
    assert read(rows, "sft")[0]["messages"][1] == DONE[0] | {"reasoning_content": "Hm."}


@pytest.mark.parametrize(
    "part, source",
    [
        ({"type": "input_image", "image_url": "a.png"}, "a.png"),
        ({"type": "image", "source": {"media_type": "image/png", "data": "AA=="}}, "data:image/png;base64,AA=="),
        ({"image": {"format": "png", "source": {"s3Location": {"uri": "s3://b/a.png"}}}}, "s3://b/a.png"),
        ({"fileData": {"mimeType": "image/png", "fileUri": "gs://b/a.png"}}, "gs://b/a.png"),
    ],
)
def test_image_parts(part, source):
    rows = Dataset.from_list([{"messages": [turn("user", part), *DONE]}], on_mixed_types="use_json")
    assert read(rows, "sft")[0]["messages"][0]["content"] == [{"type": "image", "image": source}]


def test_what_is_not_read_is_listed(caplog):
    read(Dataset.from_list([{"question": "Tree?", "options": ["Oak", "Cod"], "answer": "Oak"}]), "sft")
    assert "Not read: ['options']" in caplog.text


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "task, row, expected",
    [
        ("sft", {"instruction": "Light it.", "input": "", "output": "Done."}, {"prompt": ASK, "completion": DONE}),
        ("sft", {"conversations": [{"from": "human", "value": "Light it."}]}, {"messages": ASK}),
        (
            "dpo",
            {"question": "Light it.", "chosen": "Done.", "rejected": "No."},
            {"prompt": ASK, "chosen": DONE, "rejected": assistant("No.")},
        ),
    ],
)
def test_a_foreign_row_becomes_trls_own(task, row, expected, streams):
    rows = Dataset.from_list([row])
    assert list(read(rows.to_iterable_dataset() if streams else rows, task)) == [expected]
