"""The layouts in which datasets come, and how to tell which one a dataset has."""

import math
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

from ...common.origins import ORIGIN
from ..dataset import Row
from ..media.rows import MEDIA_COLUMNS
from ..task import Task
from .turns import LOSS_KEYS, ROLES, is_json_answer


# For each task, its columns, and the value of a blank cell if it has one
NUMBERS: dict[Task, dict[str, float | None]] = {
    Task.REWARD: {"margin": 0.0},
    Task.DPO: {"ref_chosen_logps": None, "ref_rejected_logps": None},
    Task.KTO: {"ref_logps": None, "ref_KL_logps": None},
}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d{1,2}|\d{4,})")  # with three digits, it may separate thousands
_NUMBER = re.compile(r"-?\d+(\.\d*)?")
USUAL_CHATS = ("messages", "conversations", "conversation")
_RARE_CHATS = ("contents", "texts")  # names that other things have too, so they come last
CHATS = (*USUAL_CHATS, *_RARE_CHATS)
QUESTIONS = ("prompt", "instruction", "query", "question", "problem", "input")
ANSWERS = ("completion", "output", "response", "answer", "solution")
LABELS = ("label", "kto_tag")
LABEL_VALUES = dict.fromkeys(["true", "1", "1.0", "yes", "good", "desirable"], True)
LABEL_VALUES |= dict.fromkeys(["false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable"], False)
GEMINI_SYSTEMS = ("systemInstruction", "system_instruction")
SYSTEMS = ("system", "system_prompt", *GEMINI_SYSTEMS)
TOOLS = ("tools", "functions", "toolConfig")
TOKENS = ("input_ids", "prompt_ids", "chosen_ids", "rejected_ids", "chosen_input_ids", "rejected_input_ids")
CONTEXTS = ("context", "passage")
_PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("chosen_messages", "rejected_messages"),
    ("response", "rejected_response"),
    ("output", "rejected_response"),
)
_DESCRIPTIONS = {
    "sft": "prompt, completion; messages; conversations; {text}; instruction, output; query, response; question, "
    "answer; input_ids",
    "answered": "prompt, completion; messages; conversations; instruction, output; query, response; question, answer",
    "pairs": "prompt, chosen, rejected; chosen, rejected; question, instruction or conversations with chosen, rejected; "
    "messages, rejected_response; input, preferred_output, non_preferred_output",
    "kto": "prompt, completion, label; messages, label; instruction, output, kto_tag; prompt, chosen, rejected",
    "ppo": "prompt; messages; conversations; instruction; query; question; input_ids",
    "grpo": "prompt; messages; conversations; instruction; query; question",
}
_OPTION = "dataset_columns"
REFERENCE = "trl_reference"  # beside a prompt, the row's own answer, for a metric that is used as a reward
AS_GIVEN = "trl_as_given"  # the user's columns as JSON, for `trl evaluate` and `trl generate` to write again
TURN = "trl_turn"  # the turn that is scored, in a copy of a row that has several
TEMPLATED = {"question": "trl_question", "answer": "trl_answer"}  # what the two templates make of a row
COPIED = "trl_given_"  # before the name of a column that reading changes, but that reward functions are to get
_INTERNAL = (ORIGIN, REFERENCE, AS_GIVEN, TURN, "trl_verdict", *TEMPLATED.values())


def _number_in(row: Row, column: str, blank: float | None) -> float:
    text = "" if row.get(column) is None else str(row[column]).strip()
    if text in ("", "nan") and blank is not None:
        return blank
    try:
        number = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"its `{column}` is {text[:40]!r}, which is not a number such as 0.5. Correct it.")
    return number


def numbers_in(row: Row, task: Task) -> dict[str, float]:
    return {name: _number_in(row, name, blank) for name, blank in NUMBERS.get(task, {}).items() if name in row}


def refuse_weight(row: Row) -> None:
    """Refuse a row that asks for a weight of its own."""
    for key in row.keys() & LOSS_KEYS:
        value = str(row[key]).strip().lower()
        is_weight = key.endswith(("weight", "scale")) and _NUMBER.fullmatch(value) and float(value) != 1
        if is_weight or value in ("0", "false"):
            raise ValueError(
                f"it has `{key}: {value}`, but every row is trained fully. Remove such rows, or set `dataset_columns` to "
                f'{{"{key}": null}} if the column means something else.'
            )


def is_internal(column: str) -> bool:
    """Whether a column is one that we added to the user's."""
    return column in _INTERNAL or column.startswith(COPIED)


def is_undesirable(row: Row) -> bool:
    """Whether a row is labelled as a bad answer. Outside KTO, a `label` of 0 or "no" may well be a class."""
    label, tag = (str(row.get(name)).strip().lower() for name in LABELS)
    return label in ("false", "bad", "undesirable") or LABEL_VALUES.get(tag) is False


def known_layouts(task: Task, text_field: str = "text") -> list[tuple[str, ...]]:
    """The sets of columns that a task trains on, in order of preference. trl's own come before those they overlap."""
    pairs: list[tuple[str, ...]] = [(prompt, *pair) for pair in _PAIRS for prompt in (*QUESTIONS, *USUAL_CHATS)]
    pairs += [*product(USUAL_CHATS, ("rejected_response", "rejected_messages")), ("chosen", "rejected")]
    pairs += [("chosen_messages", "rejected_messages")]
    chats, rare = [(name,) for name in USUAL_CHATS], [(name,) for name in _RARE_CHATS]
    prompts = [("prompt",), *chats, *((name,) for name in QUESTIONS[1:]), *rare]
    texts = list(chats)
    texts.insert(2 if text_field == "text" else 1, (text_field,))  # a field that was asked for wins over ShareGPT's
    layouts: dict[Task, list[tuple[str, ...]]] = {
        Task.SFT: [("input_ids",), ("prompt", "completion"), *texts, *product(QUESTIONS, ANSWERS), *rare],
        Task.DPO: [*pairs, ("prompt_ids", "chosen_ids", "rejected_ids")],
        Task.REWARD: [("chosen_ids", "rejected_ids"), ("chosen_input_ids", "rejected_input_ids"), *pairs],
        Task.KTO: [*pairs, *product(QUESTIONS, ANSWERS, LABELS), *product(CHATS, LABELS)],
        Task.PPO: [("input_ids",), *prompts],
        Task.GRPO: [*prompts],
        Task.ANSWERED: [("prompt", "completion"), *chats, *product(QUESTIONS, ANSWERS), *rare],
    }
    return layouts[task]


def best_layout(
    layouts: list[tuple[str, ...]], present: Collection[str], chosen: Collection[str]
) -> tuple[str, ...] | None:
    """The first layout that fits the `present` columns, among those with the most names that the user has `chosen`."""
    matches = [names for names in layouts if all(name in present for name in names)]
    return max(matches, key=lambda names: sum(name in chosen for name in names), default=None)


def known_names(task: Task, text_field: str = "text") -> set[str]:
    """Every column that means something in one of a task's layouts."""
    names = {name for layout in known_layouts(task, text_field) for name in layout}
    names |= set(NUMBERS.get(task, ()))
    return names | {*SYSTEMS, *TOOLS, *MEDIA_COLUMNS, "history", "input", "instructions", "chat_template_kwargs"}


class UnknownLayout(ValueError):
    """No known layout has these columns."""

    def __init__(self, found: Iterable[str], task: Task, text_field: str) -> None:
        expected = _DESCRIPTIONS.get(task, _DESCRIPTIONS["pairs"]).format(text=text_field)
        super().__init__(
            f"found the columns {[name[:60] for name in found]}, but expected {expected}. Say which column is which "
            f'with `{_OPTION}`, such as {{"prompt": "your_column"}}, or map each row to a known layout with '
            "`--dataset_transform file.py:function`."
        )


@dataclass(frozen=True)
class Layout:
    """
    Which column holds what.

    Args:
        prompt (`str`, *optional*):
            The column of the question, or of the conversation.
        answers (`tuple[str, ...]`):
            The columns of the answers that are not inside `prompt`.
        is_chat (`bool`):
            Whether the row is a conversation, rather than plain text.
        label, system, input, history, tools (`str`, *optional*):
            The columns of KTO's label, the system prompt, the question's second part, earlier exchanges and tools.
    """

    task: Task
    prompt: str | None
    answers: tuple[str, ...]
    is_chat: bool
    label: str | None = None
    system: str | None = None
    input: str | None = None
    history: str | None = None
    tools: str | None = None

    @property
    def columns(self) -> list[str]:
        """The columns that are read."""
        names = (self.system, self.history, self.prompt, self.input, *self.answers, self.label, self.tools)
        return [name for name in names if name is not None]

    @property
    def targets(self) -> tuple[str, ...]:
        """The columns of trl's own that they become."""
        if not self.task.answers:
            return ("prompt",)
        if self.task in (Task.SFT, Task.ANSWERED):
            return ("prompt", "completion") if self.answers else ("messages",)
        if self.label is not None:
            return ("prompt", "completion", "label")
        return ("chosen", "rejected") if self.prompt is None else ("prompt", "chosen", "rejected")

    @property
    def is_foreign(self) -> bool:
        return tuple(filter(None, (self.prompt, *self.answers, self.label))) != self.targets


def starts_conversation(answer: object) -> bool:
    """Whether an answer's column holds the whole conversation."""
    if not isinstance(answer, list) or not answer or not isinstance(answer[0], dict):
        return False
    role = str(answer[0].get("role") or answer[0].get("from")).lower()
    return ROLES.get(role) in ("system", "developer", "user")


def _holds_prompt(row: Row, column: str) -> bool:
    """Whether the answers repeat a column, so that it adds nothing."""
    question, answers = row[column], (row["chosen"], row["rejected"])
    if all(map(starts_conversation, answers)):
        return True
    if not all(isinstance(text, str) for text in (question, *answers)):
        return False
    return question.strip() in os.path.commonprefix(answers)


def _shares_prompt(row: Row) -> bool:
    chosen, rejected = row["chosen"], row["rejected"]
    if isinstance(chosen, str) and isinstance(rejected, str):
        return any(character.isspace() for character in os.path.commonprefix([chosen, rejected]).lstrip())
    return starts_conversation(chosen)


def _has_text(rows: list[Row], column: str) -> bool:
    return any(isinstance(row[column], str) and row[column].strip() for row in rows)


def _refuse_unread_prompt(layout: Layout, rows: list[Row]) -> None:
    if 5 * sum(not _shares_prompt(row) for row in rows) < len(rows):
        return
    unread = [name for name in rows[0] if name not in (*layout.columns, *MEDIA_COLUMNS) and _has_text(rows, name)]
    unread = [name for name in unread if not is_internal(name)]
    unread = [name for name in unread if not all(_holds_prompt(row, name) for row in rows)]
    if unread:
        longest = max(unread, key=lambda name: sum(len(str(row[name])) for row in rows))
        raise ValueError(
            f"`chosen` and `rejected` share no prompt, and the text in {unread} would not be read. If `{longest}` is "
            f'the prompt, set `{_OPTION}` to {{"question": "{longest}"}} for a user\'s turn, or {{"prompt": '
            f'"{longest}"}} for plain text. If there is no prompt, set it to {{"prompt": null}}.'
        )


def _refuse_rivals(layout: Layout, rows: list[Row]) -> None:
    """Refuse a column that another tool might have read in place of, or beside, those that we picked."""
    is_single = len(layout.answers) == 1 and layout.prompt not in CHATS
    rivals = (*QUESTIONS, *CONTEXTS, *(ANSWERS if is_single else ()))
    for name in rows[0]:
        if name in layout.columns or name not in rivals or not _has_text(rows, name):
            continue
        slot = layout.answers[0] if name in ANSWERS else layout.prompt
        if all(str(row[name] or "").strip() in str(row[str(slot)]) for row in rows) and name not in ANSWERS:
            continue
        use = f'{{"{slot}": "{name}"}} to train on it' if name in ANSWERS else f'{{"input": "{name}"}} to append it'
        raise ValueError(
            f"the columns {layout.columns} would be read, and `{name}` would not. Set `{_OPTION}` to {use}, or to "
            f'{{"{slot}": "{slot}"}} to leave it out.'
        )


def _lists_functions(tools: object) -> bool:
    return isinstance(tools, str | list | dict) and "name" in str(tools) and "{" in str(tools)


def _first(names: Iterable[str], present: Collection[str]) -> str | None:
    return next((name for name in names if name in present), None)


def recognise(rows: list[Row], task: Task, text_field: str, chosen: Collection[str], as_chat: bool) -> Layout | None:
    """
    Return the layout of a dataset, or `None` if it holds tokens or running text, which are trained on as they are.

    Args:
        rows (`list[dict]`):
            Its first rows.
        chosen (`Collection[str]`):
            The names that the user has settled with `dataset_columns`.
        as_chat (`bool`):
            Whether there is a system prompt for every row, so that plain strings are turns.
    """
    first = rows[0]
    names = best_layout(known_layouts(task, text_field), first, chosen)
    if names is None or (names[0] in _RARE_CHATS and not isinstance(first[names[0]], list)):
        raise UnknownLayout(first, task, text_field)
    if names[0] in TOKENS or (names == (text_field,) and isinstance(first[text_field], str | None)):
        if as_chat:
            raise ValueError(
                f"`{names[0]}` is not a conversation, so it has no place for --system_prompt. Leave that out, or name a "
                f'question and an answer in `{_OPTION}`, such as {{"question": "text", "answer": "your_column"}}.'
            )
        return None

    label = _first(names, LABELS)
    prompt = None if names[0] in ("chosen", "chosen_messages") else names[0]
    answers = tuple(name for name in names if name not in (prompt, label))
    if prompt not in (None, "prompt") and answers == ("chosen", "rejected"):
        if all(_holds_prompt(row, str(prompt)) for row in rows):
            prompt = None
    is_whole_chat = prompt in CHATS and not answers and task in (Task.SFT, Task.ANSWERED)
    if is_whole_chat and isinstance(first[str(prompt)], list) and starts_conversation(first[str(prompt)][-1:]):
        answers = tuple(filter(None, [_first(ANSWERS, first)]))  # it ends in a question
    own = [name for name in (prompt, *answers) if name is not None]
    are_texts = all(not isinstance(first[name], list | dict) or is_json_answer(first[name]) for name in own)
    is_plain = are_texts and set(own) <= {"prompt", "completion", "chosen", "rejected"}
    systems = (*SYSTEMS, "instructions") if prompt == "input" or "instructions" in chosen else SYSTEMS  # OpenAI's
    system, history = _first(systems, first), _first(["history"], first)
    # Only a chat template has a place for these
    has_tools = any(_lists_functions(row.get("tools")) for row in rows)
    is_chat = not is_plain or as_chat or has_tools or any(name in chosen for name in (system, history) if name)
    is_question = prompt in QUESTIONS and prompt != "input" and isinstance(first[prompt], str | None)
    has_input = is_question and (
        prompt != "prompt" or "input" in chosen or not set(answers) <= {*_PAIRS[0], "completion"}
    )
    second = _first(["input"], first) if has_input else None
    tools = _first(TOOLS, first) if is_chat else None
    layout = Layout(task, prompt, answers, is_chat, label, system, second, history, tools)

    if prompt is None and "chosen" in names and "prompt" not in chosen:
        _refuse_unread_prompt(layout, rows)
    if layout.is_foreign and prompt in QUESTIONS and not chosen:
        _refuse_rivals(layout, rows)
    return layout


def as_passed(row: Row) -> dict[str, Any]:
    """A row as a reward function gets it: with the user's own columns, and its `prompt` as it was read."""
    copies = {name.removeprefix(COPIED): value for name, value in row.items() if name.startswith(COPIED)}
    return {name: value for name, value in row.items() if name == REFERENCE or not is_internal(name)} | copies
