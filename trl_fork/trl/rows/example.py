"""A row, in the one shape that is encoded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import ProcessorMixin

from ..data_utils import extract_prompt
from ..media import MEDIA_COLUMNS, MediaRow, has_media, split_media
from .conversion import split_pair
from .layouts import starts_conversation
from .turns import Message, from_json, read_turns


Content = str | list[Message]

ANSWER_MEDIA_COLUMNS = tuple(f"{answer}_{name}" for answer in ("chosen", "rejected") for name in MEDIA_COLUMNS)
# Every column that an example is made from, but for SFT's running text
COLUMNS = (
    *("prompt", "completion", "chosen", "rejected", "messages", "tools", "chat_template_kwargs"),
    *MEDIA_COLUMNS,
    *ANSWER_MEDIA_COLUMNS,
)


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

    prompt: Any
    answers: list[Any]
    media: MediaRow = field(default_factory=lambda: MediaRow("", [], []))
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)

    @classmethod
    def from_row(cls, row: Mapping[str, Any], processor: Any, task: str, text_field: str = "text") -> "Example":
        """
        Make an example of a row in trl's own format, without opening its media or modifying it.

        The message of a `ValueError` continues the phrase "Row N of the dataset:".
        """
        if task in ("dpo", "reward"):
            prompt, answers = _pair(row, task)
        else:
            prompt, answers = _single(row, task, text_field)
        if isinstance(prompt, list) or any(isinstance(answer, list) for answer in answers):
            prompt = read_turns(prompt, "user") if prompt else []
            answers = [read_turns(answer, "assistant") for answer in answers]
        kwargs = {"tools": from_json(row.get("tools"), "`tools`") or None}
        kwargs |= {key: value for key, value in (row.get("chat_template_kwargs") or {}).items() if value is not None}
        example = cls(prompt, answers, template_kwargs=kwargs)
        if has_media(row):
            example._gather_media(row, processor)
        return example

    def _gather_media(self, row: Mapping[str, Any], processor: Any) -> None:
        if not isinstance(processor, ProcessorMixin):
            raise ValueError("it has an image or a video, but the model takes only text.")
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


def refuse_answer_media(row: Mapping[str, Any]) -> None:
    for column in ANSWER_MEDIA_COLUMNS:
        if has_media({"images": row.get(column)}):
            raise ValueError(
                f"it has `{column}`, but both answers are scored on the prompt's media, so it would be ignored. Remove "
                "the column, or pass a `data_collator` that uses it, with `skip_prepare_dataset`."
            )


def _pair(row: Mapping[str, Any], task: str) -> tuple[Content, list[Content]]:
    refuse_answer_media(row)
    for key in ("chosen", "rejected"):
        if row.get(key) is None or row[key] == []:
            raise ValueError(f"it has no `{key}`. Give each row a `chosen` and a `rejected` answer.")
    prompt, answers = row.get("prompt"), [row["chosen"], row["rejected"]]
    if prompt is not None and not (isinstance(prompt, str) and all(map(starts_conversation, answers))):
        return prompt, answers
    if isinstance(answers[0], str):
        split: dict[str, Any] = extract_prompt(dict(row))
        return split["prompt"], [split["chosen"], split["rejected"]]
    if task == "reward" and (answers[0][0] != answers[1][0] or min(map(len, answers)) < 2):
        return [], answers
    shared, rests = split_pair(*answers)
    return shared, [*rests]


def _single(row: Mapping[str, Any], task: str, text_field: str) -> tuple[Content, list[Content]]:
    prompt, completion = row.get("prompt"), row.get("completion")
    if prompt is not None and (completion is not None or task == "ppo"):
        return prompt, [] if task == "ppo" else [row["completion"]]
    for name in ("messages", "conversations", text_field):
        if row.get(name) is not None:
            return "", [row[name]]
    if prompt is None:
        raise ValueError(f"it has no `prompt`, `messages` or `{text_field}` (its columns: {list(row)}). Add one.")
    return prompt, []
