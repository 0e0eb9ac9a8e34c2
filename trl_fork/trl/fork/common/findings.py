"""What is wrong with a dataset or a run. Every stage reports here, and here it is decided what stops the run."""

import copy
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock

from .escaping import escape, json_line, warn
from .origins import Origin, listed


BAD = "rows_skipped"  # the row cannot be read or rendered, so there is no training on it in spite of that

ERRORS = {
    BAD: "The row cannot be trained.",
    "no_trained_tokens": "No token is trained, so the row teaches nothing.",
    "labels_misaligned": "The labels do not line up with the input, so the model learns the wrong tokens.",
    "label_out_of_range": "A token is not in the model's vocabulary.",
    "content_lost": "Some of what the row says never reaches the model.",
    "eos_not_trained": "The answer does not end in a trained stop token, so it does not teach the model to stop.",
    "prompt_trained": "The prompt is trained, although it was meant to be masked.",
    "padding_trained": "Padding is trained, so the model learns to write it.",
    "media_tokens_trained": "Image or video placeholders are trained, and they drown out the text.",
    "box_outside": "A box or a point lies outside the image that the model sees.",
    "too_long": "The row has more tokens than the model has positions.",
    "answer_split": "Packing cuts the row apart, so the rest of its answer is trained with no prompt.",
    "duplicate_special_token": "A special token is doubled, which it will not be at inference.",
    "others_trained": "Turns that are not the assistant's are scored as if it had written them.",
    "undesirable_trained": "An answer that is labelled as bad is trained like a good one.",
    "flat_messages": "Each message is trained as a text of its own, so the model learns no dialogue.",
    "no_answer": "The conversation has no assistant turn, so the model learns to write prompts.",
    "marker_in_text": "A message's text holds a turn marker, which becomes a real control token.",
    "prompt_has_answer": "The prompt ends in an answer, so the model is asked for a second one.",
    "answer_visible": "The model reads the answer that it is to predict.",
    "target_unmatched": "Some layers that were to get a LoRA have none.",
    "tokens_unlearnable": "The adapter cannot learn some of the tokens that are trained.",
    "packing_leaks": "Packed rows attend to each other.",
    "updates_rounded_away": "The weights are in half precision, which rounds most updates of this size away.",
}
WARNINGS = {
    "rows_dropped": "The row is dropped before training.",
    "truncated": "The row is cut short.",
    "empty_completion": "The answer is empty, so the model learns to say nothing.",
    "empty_prompt": "The pair has no prompt, so its answers are compared with no question.",
    "identical_answers": "The two answers are the same, so there is no preference to learn.",
    "reasoning_dropped": "The reasoning of an earlier turn is left out, as it is at inference.",
    "context_differs": "An answer is trained after other tokens than it follows at inference.",
    "column_ignored": "A column never reaches the model.",
    "prompt_repeated": "The answer repeats its prompt, so the model learns to.",
    "image_enlarged": "A small image is blown up into many tiles, which cost time and show nothing more.",
    "unknown_role": "A turn has a role that we do not know, so it is not taken for the assistant's.",
    "unknown_tool": "A function is called that the model is not shown.",
    "media_missing": "A placeholder has no image or video behind it, so it is trained as text.",
    "file_warning": "Part of a file had to be guessed or left out.",
    "eval_in_train": "Eval rows are trained on, so their scores are too good.",
    "weights_not_moving": "The weights do not move, so the run learns next to nothing.",
    "no_signal": "No completion is preferred to another, so there is nothing to learn.",
    "chosen_falling": "The preferred answers are becoming less likely too, whatever the loss shows.",
    "worse_than_best": "The run ends on a clearly worse model than it had.",
    "reward_collapsed": "The reward has fallen far below what the policy had reached.",
    "kl_runaway": "The KL divergence from the reference has run away.",
    "answers_unfinished": "The answers are cut off, and are scored as if they had ended.",
}
EFFECTS = ERRORS | WARNINGS
MAX_BAD = 0.25  # the share of rows that may be skipped
SKIPPED_ROWS = "skipped_rows.jsonl"
_FEWEST_ROWS = 100  # of a stream, before which that share says little
_PARTICULARS = re.compile(r"""\(.*\)|'.*'|".*"|\d+""")  # in which the messages of one cause differ


class Fault(NamedTuple):
    """
    One thing that is wrong with a row, a dataset or a run.

    Args:
        cause (`str`):
            The cause and the remedy. For a row, it follows the row's name and a colon.
        excerpt (`str`):
            The text around the fault.
        is_certain (`bool`, *optional*):
            Whether it is an error. By default, its code says.
        lost (`int`):
            The number of tokens that are cut off or dropped.
    """

    code: str
    cause: str
    excerpt: str = ""
    is_certain: bool | None = None
    lost: int = 0

    @property
    def severity(self) -> str:
        is_error = self.code in ERRORS if self.is_certain is None else self.is_certain
        return "error" if is_error else "warning"


class DataFileError(ValueError):
    """A data file cannot be used. The message names the file, the place and what was expected."""


class LabelCheckError(ValueError):
    """The run would train wrongly, so it does not start, or does not go on."""


@dataclass
class Finding:
    """
    One kind of fault, and the rows that have it.

    Args:
        code (`str`):
            Name of the fault, such as `"eos_not_trained"`.
        severity (`str`):
            `"error"`, which stops training, or `"warning"`.
        message (`str`):
            The effect, and the cause and remedy for the first of the rows.
        excerpt (`str`):
            Text around the fault in that row.
        dataset (`str`):
            Name of the dataset.
        accepted (`bool`):
            Whether it is in `accept_label_findings`, or its rows are skipped, so that it does not stop training.
    """

    code: str
    severity: str
    message: str
    excerpt: str
    dataset: str
    accepted: bool
    origins: list[Origin] = field(default_factory=list, repr=False)

    @property
    def rows(self) -> list[int]:
        """0-based indices in the dataset or the file that was passed, before any sampling, dropping or shuffling."""
        return [origin.index for origin in self.origins]

    @property
    def count(self) -> int:
        return len(self.origins)

    @property
    def is_fatal(self) -> bool:
        return self.severity == "error" and not self.accepted

    def summary(self) -> str:
        return f"{self.code} in {listed(self.origins)}" if self.origins else self.code

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "origins"}
        return {"count": self.count, "rows": self.rows, "places": list(map(str, self.origins)), **fields}

    def __str__(self) -> str:
        return f"{self.summary()}{f' of the {self.dataset} dataset' if self.origins else ''}. {self.message}"


def refuse(findings: Iterable[Finding]) -> None:
    """Raise if any of `findings` stops training."""
    errors = [finding for finding in findings if finding.is_fatal]
    if not errors:
        return
    codes = list(dict.fromkeys(finding.code for finding in errors if finding.code != BAD))
    ways = [f"To train in spite of this, set accept_label_findings={codes}."] if codes else []
    if all(finding.origins for finding in errors):
        ways.append(f"To leave such rows out, if they are at most {MAX_BAD:.0%}, set `skip_bad_rows`.")
    lines = [escape(f"- {finding}") for finding in errors]
    raise LabelCheckError("\n".join(["Training would go wrong:", *lines, " ".join(ways)]))


@dataclass
class Findings:
    """
    The findings of the dataset `name`. A row with an error that is not `accepted` is bad.

    Args:
        skips (`bool`):
            Whether bad rows are left out from the start. They are recorded in the output `folder`, if there is one.
        first_step (`int`, *optional*):
            The number of rows in a step, once training has begun. A bad row that comes after those is skipped.
    """

    name: str = "train"
    accepted: Collection[str] = ()
    skips: bool = False
    folder: str | None = None
    first_step: int | None = None
    bad: dict[Origin, Fault] = field(default_factory=dict)
    _by_kind: dict[tuple[str, str], Finding] = field(default_factory=dict)
    _known: set[tuple[tuple[str, str], Origin]] = field(default_factory=set)
    _announced: set[tuple[str, str]] = field(default_factory=set)
    _skipped: set[Origin] = field(default_factory=set)

    @classmethod
    def of(cls, args: Any, name: str = "train") -> Self:
        """Take the ways on from a trainer's config or a command's options, as far as it has them."""
        accepted = getattr(args, "accept_label_findings", None) or ()
        return cls(name, accepted, getattr(args, "skip_bad_rows", False), getattr(args, "output_dir", None))

    @property
    def items(self) -> list[Finding]:
        """Errors first."""
        order = list(EFFECTS)
        return sorted(self._by_kind.values(), key=lambda item: (item.severity, order.index(item.code)))

    def copy(self, name: str) -> Self:
        """For a report, which may find more."""
        result = copy.deepcopy(self, {id(origin): origin for _, origin in self._known})
        result.name = name
        for finding in result.items:
            finding.dataset = name
        return result

    def adopt(self, findings: Iterable[Finding]) -> None:
        """Take in what an earlier stage has found and announced."""
        for finding in findings:
            kind = finding.code, finding.severity
            own = self._by_kind.setdefault(kind, finding)
            own.origins = finding.origins + own.origins if own is not finding else own.origins
            self._announced.add(kind)

    def has(self, code: str) -> bool:
        return any(code == known for known, _ in self._by_kind)

    def add(self, fault: Fault, origin: Origin | None = None) -> None:
        kind, is_accepted = (fault.code, fault.severity), fault.code in self.accepted and fault.code != BAD
        cause = fault.cause if origin is None else f"{origin}: {fault.cause}"
        if kind not in self._by_kind:
            message = f"{EFFECTS[fault.code]} {cause}"
            self._by_kind[kind] = Finding(*kind, message, fault.excerpt[:300], self.name, is_accepted)
        elif fault.code in ("file_warning", "column_ignored") and origin is None:  # each says something else
            self._by_kind[kind].message += "" if cause in self._by_kind[kind].message else f" {cause}"
        if origin is None or (kind, origin) in self._known:
            return
        self._known.add((kind, origin))
        self._by_kind[kind].origins.append(origin)
        if fault.severity == "error" and not is_accepted:
            self.bad.setdefault(origin, fault)

    def announce(self) -> None:
        """Log each warning that is new."""
        for kind, finding in self._by_kind.items():
            if finding.severity == "warning" and not finding.accepted and kind not in self._announced:
                self._announced.add(kind)
                warn(f"{finding} (`accept_label_findings` silences this.)")

    def _unreadable(self, total: int) -> ValueError:
        """One error for the rows that cannot be trained, with a line for each cause."""
        causes: dict[tuple[str, str], list[Origin]] = {}
        for origin in sorted(self.bad, key=lambda origin: (origin.source, origin.number)):
            causes.setdefault((origin.source, _PARTICULARS.sub("", self.bad[origin].cause)), []).append(origin)
        lines = []
        for first, *others in list(causes.values())[:10]:
            more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
            also = f" Likewise {', '.join(str(origin.number) for origin in others[:5])}{more}." if others else ""
            lines.append(f"{first}: {self.bad[first].cause}{also}")
        remedy = "Correct them, or pass --skip_bad_rows to go on with the rest."
        if len(self.bad) > MAX_BAD * total:
            remedy = f"Over {MAX_BAD:.0%} cannot be skipped. If the layout is another, give --dataset_transform."
        lines.append(f"{len(self.bad):,} of the {total:,} rows that were read are bad. {remedy}")
        kind = ValueError if first.line is None else DataFileError
        return kind("\n".join(map(escape, lines)))

    def _record(self, origin: Origin) -> bytes:
        cause = f"{origin}: {self.bad[origin].cause}" if origin.line is None else self.bad[origin].cause
        if origin.line is None:
            record = {"file": None, "line": None, "cause": cause, "dataset": origin.source, "row": origin.index}
        else:
            record = {"file": origin.source, "line": origin.line, "cause": cause}
        return json_line(record).encode()

    def _skip(self) -> None:
        """Write the bad rows to the log file, each once, however many processes, workers and epochs meet it."""
        new = [origin for origin in self.bad if origin not in self._skipped]
        self._skipped.update(new)
        for finding in self._by_kind.values():
            finding.accepted |= finding.severity == "error" and bool(finding.origins)
        if not new:
            return
        text = f"Skipped {len(new):,} bad rows. {new[0]}: {self.bad[new[0]].cause}"
        if self.folder is None:
            return warn(text)
        path = Path(self.folder, SKIPPED_ROWS)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(".skipped_rows.lock")), path.open("a+b") as file:
            file.seek(0)
            known = set(file)
            file.writelines(line for line in map(self._record, new) if line not in known)
        warn(f"{text} {path} has the place and the cause of each.")

    def settle(self, total: int) -> Collection[Origin]:
        """
        Return the rows to leave out, once all `total` have been seen. Raise if a row that stays cannot be encoded.

        Any other error waits for `train()`, so that the user can first look at the report.
        """
        self.announce()
        if self.skips and len(self.bad) <= MAX_BAD * total:
            self._skip()
            return self.bad.keys()
        if any(fault.code == BAD for fault in self.bad.values()):
            raise self._unreadable(total)
        return ()

    def keeps(self, origin: Origin, seen: int) -> bool:
        """Decide on a row that is checked as it comes. It is the last of the `seen` so far."""
        self.announce()
        if origin not in self.bad:
            return True
        is_late = self.first_step is not None and seen > self.first_step
        total = max(seen, _FEWEST_ROWS)
        if origin in self._skipped or ((self.skips or is_late) and len(self.bad) <= MAX_BAD * total):
            self._skip()
            return False
        if self._skipped or self.bad[origin].code == BAD:
            raise self._unreadable(seen)
        if self.first_step is not None:
            refuse(self.items)
        return True
