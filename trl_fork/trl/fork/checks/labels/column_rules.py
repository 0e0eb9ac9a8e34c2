"""Faults in the columns of a row that are not trained on: text that is lost, or that says what the row is."""

import re
from collections.abc import Iterator

from torch.utils._pytree import tree_leaves

from ...common.findings import Fault
from ...data.dataset import Row
from ...data.example import COLUMNS, Example
from ...data.layouts.known import CONTEXTS, QUESTIONS, SYSTEMS, is_undesirable
from ...data.layouts.turns import REASONING_KEYS, ROLES, text_of
from ...data.media.rows import MEDIA_COLUMNS, has_media
from ...data.task import Task
from .conservation import TokenText


_CHOICES = ("options", "choices")  # without which a question is another
_INPUTS = {*QUESTIONS, *SYSTEMS, *CONTEXTS, *REASONING_KEYS, "history", *_CHOICES, *"abcd"}
_METADATA = re.compile(
    r"(^|_)(id|uuid|source|url|tag|categor|meta|licen[cs]e|model|date|time|lang|subject|topic|dataset)"
)
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
_MEDIA_COLUMN = re.compile(r"(image|img|picture|photo|video|audio)s?(_?(path|url|file|filename|name)s?)?")
_TAG = re.compile("<(image|video|audio)>")


def _real_text(name: str, value: object) -> list[str]:
    """Sentences, or a list of alternatives. An id or a source has a few words, which a name like theirs allows more of."""
    texts = [text for text in tree_leaves(value) if isinstance(text, str) and text.strip()]
    is_metadata = _METADATA.search(name.lower())
    if name.lower() in _INPUTS or (isinstance(value, list) and len(texts) > 1 and not is_metadata):
        return texts
    return [text for text in texts if len(_WORD.findall(text[:1000])) >= (8 if is_metadata else 4)]


def unread_columns(row: Row, sequences: list[TokenText]) -> Iterator[Fault]:
    for name, value in row.items():
        match = None if name in MEDIA_COLUMNS else _MEDIA_COLUMN.fullmatch(name.lower())
        if match and has_media({"images": value or None} if isinstance(value, str) else {"images": value}):
            is_audio = match[1] == "audio"
            if has_media(row) and not is_audio:  # it says where the media came from
                continue
            if name in ("audio", "audios") or _TAG.search(sequences[0].text):
                remedy = "Pass a `data_collator` for audio." if is_audio else "Name it in `dataset_columns`."
                yield Fault("content_lost", f"the media in `{name}` are not read. {remedy}", str(value)[:80])
        elif name == "objects" and value and re.search("<(bbox|ref-object)>", sequences[0].text):
            cause = "ms-swift's `objects` are not read, so `<bbox>` and `<ref-object>` are trained as text."
            yield Fault("column_ignored", f"{cause} Fill them in with `--dataset_transform`.", str(value)[:80])
        elif name not in COLUMNS and not name.startswith("trl_") and not name.endswith(("_ids", "_mask", "labels")):
            for text in _real_text(name, value):
                if all(sequence.missing(text) for sequence in sequences):
                    cause = (
                        f"the text of `{name}` is not read. Put it into the row with `dataset_columns` or "
                        f'`--prompt_template`, or set `dataset_columns` to {{"{name}": null}}.'
                    )
                    yield Fault("column_ignored", cause, sequences[0].missing(text) or "", name.lower() in _CHOICES)
                    break


def mistaken_rows(row: Row, example: Example, task: Task) -> Iterator[Fault]:
    """Rows that can be read, but were written to mean something else."""
    is_sft = task is Task.SFT
    if is_sft and is_undesirable(row):
        cause = "its label marks it as undesirable. Use KTO, or remove such rows."
        yield Fault("undesirable_trained", cause)
    if is_sft and not example.is_chat and not example.prompt and str(row.get("role")).lower() in ROLES:
        cause = "there is one message with a `role`, as in OASST. Join the messages of each thread into `messages`."
        yield Fault("flat_messages", cause, example.answers[0])
    if example.is_chat:
        question = text_of(example.prompt[-1]) if example.prompt else ""
        answers = [text_of(answer[0]) for answer in example.answers if answer]
    else:
        question, answers = example.prompt, example.answers
    if len(question.strip()) >= 12 and answers and all(text.lstrip().startswith(question.strip()) for text in answers):
        cause = "the answer starts with the whole prompt. Cut that off, or leave out the column of the prompt."
        yield Fault("prompt_repeated", cause, question)
