"""A row, in the one shape that is rendered."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash
from transformers import ProcessorMixin

from trl.data_utils import extract_prompt

from .dataset import Row
from .layouts.conversion import split_pair
from .layouts.known import starts_conversation
from .layouts.turns import Message, from_json, is_masked, last_turn_of, lists_tools, read_turns
from .media.rows import MEDIA_COLUMNS, MediaRow, has_media, lacks_template, split_media
from .task import Task


ANSWER_MEDIA_COLUMNS = tuple(f"{answer}_{name}" for answer in ("chosen", "rejected") for name in MEDIA_COLUMNS)
TEXT_COLUMNS = ("prompt", "completion", "chosen", "rejected", "messages", "tools", "chat_template_kwargs")
# Every column that an example is made from, but for SFT's running text
COLUMNS = (*TEXT_COLUMNS, *MEDIA_COLUMNS, *ANSWER_MEDIA_COLUMNS)

Content = Any  # a `str`, or a `list[Message]`: the same in all parts of an example


@dataclass
class Example:
    """
    Args:
        prompt (`str` or `list[dict]`):
            What comes before the answers. It is empty in a row that is trained on as a whole.
        answers (`list`):
            None for a prompt alone, one, or the chosen and the rejected. They are of the same form as `prompt`.
        media (`MediaRow`):
            The images and videos, undecoded. The text has a placeholder for each.
        template_kwargs (`dict[str, Any]`):
            The row's `tools` and `chat_template_kwargs`.
    """

    prompt: Content
    answers: list[Content]
    media: MediaRow = field(default_factory=lambda: MediaRow("", [], []))
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)

    @classmethod
    def from_text(cls, row: Row, task: Task, text_field: str = "text") -> "Example":
        """Make an example as `from_row` does, but leave out the images and videos."""
        prompt, answers = _pair(row, task) if task.answers == 2 else _single(row, task, text_field)
        if isinstance(prompt, list) or any(isinstance(answer, list) for answer in answers):
            prompt = read_turns(prompt, "user") if prompt else []
            answers = [read_turns(answer, "assistant") for answer in answers]
        kwargs = {"tools": from_json(row.get("tools"), "`tools`") or None}
        if kwargs["tools"] and isinstance(prompt, list) and lists_tools(prompt or answers[0], kwargs["tools"]):
            kwargs["tools"] = None
        kwargs |= {key: value for key, value in (row.get("chat_template_kwargs") or {}).items() if value is not None}
        return cls(prompt, answers, template_kwargs=kwargs)

    @classmethod
    def from_row(cls, row: Row, processor: object, task: str, text_field: str = "text") -> "Example":
        """
        Make an example of a row in trl's own format, without opening its media or modifying it.

        The message of a `ValueError` continues the phrase "Row N of the dataset:".
        """
        example = cls.from_text(row, Task(task), text_field)
        if has_media(row):
            example._gather_media(row, processor)
        return example

    def _gather_media(self, row: Row, processor: object) -> None:
        if not isinstance(processor, ProcessorMixin):
            raise ValueError("it has an image or a video, but the model takes only text.")
        if not self.is_chat and lacks_template(self.prompt, processor):
            self.prompt = read_turns(self.prompt, "user")
            self.answers = [read_turns(answer, "assistant") for answer in self.answers]
        is_pair = len(self.answers) == 2
        for answer in self.answers if self.is_chat and self.prompt else ():
            if has_media({"messages": [turn for turn in answer if is_pair or turn["role"] == "assistant"]}):
                raise ValueError("it has an image or a video in an answer. Move it to the prompt.")
        takes_answer = len(self.answers) == 1 and (self.is_chat or not self.prompt)
        content = self.prompt + self.answers[0] if takes_answer else self.prompt
        columns = {name: row[name] for name in MEDIA_COLUMNS if name in row}
        self.media = split_media(columns | {"prompt": content}, "prompt", processor)
        cut = len(self.prompt) if takes_answer else len(self.media.content)
        self.prompt = self.media.content[:cut]
        if takes_answer:
            self.answers = [self.media.content[cut:]]

    def at_turn(self, index: int) -> "Example":
        """A conversation's turn as the answer, with the turns and media before it as the prompt."""
        turns = self.prompt + (self.answers[0] if self.answers else [])
        contents = [turn["content"] for turn in turns[:index] if isinstance(turn.get("content"), list)]
        kinds = [part["type"] for content in contents for part in content]
        images = self.media.images[: kinds.count("image")]
        videos = self.media.videos[: kinds.count("video")]
        answers = [[turns[index]]] if index < len(turns) else []
        return replace(self, prompt=turns[:index], answers=answers, media=MediaRow(turns[:index], images, videos))

    def without_prompt(self) -> "Example":
        """Return the example with its prompt moved into each answer."""
        return replace(self, prompt=self.prompt[:0], answers=[self.prompt + answer for answer in self.answers])

    def answered(self, text: str) -> "Example":
        """Return the prompt and a generated answer as one sequence, which is how a reward model reads them."""
        answer = [{"role": "assistant", "content": text}] if self.is_chat else text
        return replace(self, answers=[answer]).without_prompt()

    def question(self) -> "Example":
        """The row's prompt, as generation, splitting and grouping take it: all that precedes the last answer."""
        if not self.is_chat or not self.answers:
            return self
        has_history = any(turn["role"] == "user" and is_masked(turn) for turn in self.answers[0])
        if self.prompt and not has_history:
            return self
        turns: list[Message] = self.prompt + self.answers[0]
        last = last_turn_of(turns, "assistant")
        return self.at_turn(last if last >= 0 else len(turns))


def with_system(row: Row, text: str | None) -> Row:
    """Open a row's conversation with this system prompt, unless it has its own."""
    if text is None:
        return row
    names = [name for name in ("prompt", "messages") if row.get(name)][:1] or ["chosen", "rejected"]
    chats = {name: row[name] for name in names if isinstance(row.get(name), list)}
    lacking = {name: turns for name, turns in chats.items() if turns[0]["role"] not in ("system", "developer")}
    return {**row, **{name: [{"role": "system", "content": text}, *turns] for name, turns in lacking.items()}}


def spelt(value: object) -> str:
    data = value.tobytes() if hasattr(value, "tobytes") else value
    return xxhash.xxh3_128_hexdigest(data) if isinstance(data, bytes) else repr(value)


def digest(value: object) -> bytes:
    """A hash of some of a row's values, images among them."""
    return xxhash.xxh3_128_digest(json.dumps(value, default=spelt, sort_keys=True).encode())


def _pair(row: Row, task: Task) -> tuple[Content, list[Content]]:
    for column in ANSWER_MEDIA_COLUMNS:
        if column in row and has_media({"images": row[column]}):
            raise ValueError(
                f"it has `{column}`, but both answers are scored on the prompt's media, so it would be ignored. Remove "
                "the column, or pass a `data_collator` that uses it, with `skip_prepare_dataset`."
            )
    for key in ("chosen", "rejected"):
        if row.get(key) is None or row[key] == []:
            raise ValueError(f"it has no `{key}`. Give each row a `chosen` and a `rejected` answer.")
    prompt, answers = row.get("prompt"), [row["chosen"], row["rejected"]]
    if prompt is not None and not (isinstance(prompt, str) and all(map(starts_conversation, answers))):
        return prompt, answers
    if isinstance(answers[0], str):
        split: dict[str, Content] = extract_prompt(dict(row))
        return split["prompt"], [split["chosen"], split["rejected"]]
    if task is Task.REWARD and (answers[0][0] != answers[1][0] or min(map(len, answers)) < 2):
        return [], answers
    return split_pair(*answers)


def _single(row: Row, task: Task, text_field: str) -> tuple[Content, list[Content]]:
    prompt = row.get("prompt")
    if prompt is not None and not task.answers:
        return prompt, []
    if prompt is not None and row.get("completion") is not None:
        return prompt, [row["completion"]]
    names = ["messages", "conversations", text_field] if text_field == "text" else ["messages", text_field]
    for name in names:
        if row.get(name) is not None:
            return "", [row[name]]
    if prompt is None:
        raise ValueError(f"it has no `prompt`, `messages` or `{text_field}` (its columns: {list(row)}). Add one.")
    return prompt, []
