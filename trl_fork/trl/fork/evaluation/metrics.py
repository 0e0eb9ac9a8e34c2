"""What is compared of an answer, and the scores of generated text."""

import importlib
import importlib.util
import inspect
import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import numpy as np

from trl.trainer.utils import get_callable_name

from ..data.layouts.turns import split_reasoning, text_of


_CALLS_START = '[{"arguments": '
# Scripts that are written without spaces, in which each character is taken as a word
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"


def _number(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


def _call(call: Mapping[str, Any]) -> str:
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    with suppress(ValueError):
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments), parse_float=_number)
    return json.dumps({"name": function.get("name"), "arguments": arguments}, ensure_ascii=False, sort_keys=True)


def without_reasoning(text: str) -> str:
    _, answer = split_reasoning(text)
    return text if answer == text else answer.lstrip()


def scored_text(turn: Any) -> str:
    """Calls are JSON in one spelling, so that they are the same text if their names and values are equal, in any order."""
    if isinstance(turn, str):
        return without_reasoning(turn)
    if turn.get("tool_calls"):
        return f"[{', '.join(sorted(map(_call, turn['tool_calls'])))}]"
    return without_reasoning(text_of(turn))


def _called(text: str) -> list[str]:
    """The names of the functions in what `scored_text` has returned."""
    with suppress(ValueError, TypeError, KeyError):
        return sorted(str(call["name"]) for call in json.loads(text)) if text.startswith(_CALLS_START) else []
    return []


def call_scores(predictions: list[str], references: list[str], has_tools: bool) -> dict[str, list[float | None]]:
    """Whether each answer rightly calls or does not and, where it should, has the right names, and arguments too."""
    said, right = list(map(_called, predictions)), list(map(_called, references))
    scores: dict[str, list[float | None]] = {}
    if has_tools or any(right):
        scores["call_decision"] = [float(bool(own) == bool(names)) for own, names in zip(said, right, strict=True)]
    if any(right):
        scores["call_name"] = [float(own == names) if names else None for own, names in zip(said, right, strict=True)]
        rows = zip(predictions, references, right, strict=True)
        scores["call_arguments"] = [float(text == expected) if names else None for text, expected, names in rows]
    return scores


def exact_match(predictions: list[str], references: list[str]) -> float:
    """The share of predictions, from 0 to 1, that equal their reference but for outer whitespace and are not empty."""
    return fmean(bool(p.strip()) and p.strip() == r.strip() for p, r in zip(predictions, references, strict=True))


def chrf(predictions: list[str], references: list[str]) -> float:
    """Corpus chrF, from 0 to 100."""
    from sacrebleu.metrics import CHRF

    return CHRF().corpus_score(predictions, [references]).score


def bleu(predictions: list[str], references: list[str]) -> float:
    """Corpus BLEU, from 0 to 100, over the n-gram orders that the predictions are long enough to have."""
    from sacrebleu.metrics import BLEU

    is_unspaced = any(re.search(f"[{_UNSPACED}]", reference) for reference in references)
    if is_unspaced:  # sacrebleu's Chinese tokenizer leaves kana and Thai in one piece
        predictions, references = (
            [re.sub(f"([{_UNSPACED}])", r" \1 ", text) for text in texts] for texts in (predictions, references)
        )
    scorer = BLEU(tokenize="zh" if is_unspaced else None, effective_order=True, force=True)
    return scorer.corpus_score(predictions, [references]).score


def _words(text: str) -> list[str]:
    """Split as ROUGE does, but keep the letters outside ASCII that it throws away."""
    kept = "".join(character if unicodedata.category(character)[0] in "LMN" else " " for character in text.lower())
    return re.sub(f"([{_UNSPACED}])", r" \1 ", kept).split() or text.split()


def rouge_l(predictions: list[str], references: list[str]) -> float:
    """The mean ROUGE-L F-measure, from 0 to 1."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=_words))
    return fmean(scorer.score(r, p)["rougeL"].fmeasure for p, r in zip(predictions, references, strict=True))


_BUILT_IN = {
    "exact_match": (exact_match, None),
    "chrf": (chrf, "sacrebleu"),
    "bleu": (bleu, "sacrebleu"),
    "rouge_l": (rouge_l, "rouge_score"),
}


class Metric(str):
    """A metric's name, carrying its function. Checkpoints and loggers, which cannot store a lambda, get the name."""

    function: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> "Metric":
        return self

    def results(self, predictions: list[str], references: list[str], rows: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the function's results by name, each for the set or for each row. `rows` have the other columns."""
        parameters = list(inspect.signature(self.function).parameters.values())
        names = [parameter.name for parameter in parameters]
        texts = {"predictions": list(predictions), "references": list(references)}
        by_name = all(name in names for name in texts)
        taken = list(texts) if by_name else names[:2]
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        columns = dict.fromkeys(key for row in rows for key in row if key not in taken and (takes_all or key in names))
        kwargs = {key: [row.get(key) for row in rows] for key in columns}
        result = self.function(**texts, **kwargs) if by_name else self.function(*texts.values(), **kwargs)

        scores: dict[str, Any] = {}
        for key, value in (result if isinstance(result, Mapping) else {self.rpartition(".")[2]: result}).items():
            try:
                scores[key] = list(map(float, value)) if np.ndim(value) else float(value)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"The generation metric {str(self)!r} returned {str(value)[:80]!r}. It must return a number, one "
                    "number for each row, or a dictionary of those."
                ) from error
        return scores


def _function(entry: str) -> Callable[..., Any]:
    if entry in _BUILT_IN:
        function, package = _BUILT_IN[entry]
        if package is not None and importlib.util.find_spec(package) is None:
            raise ImportError(
                f"The generation metric {entry!r} needs `{package}`. Run `pip install {package.replace('_', '-')}`."
            )
        return function
    module, _, name = entry.rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Unknown generation metric {entry!r}. Use one of {list(_BUILT_IN)}, a function, or the import path of "
            "one, such as `my_metrics.accuracy`."
        ) from error


def resolve_metrics(entries: Any) -> list[Metric]:
    entries = ["exact_match"] if entries is None else entries if isinstance(entries, list | tuple) else [entries]
    metrics = []
    for entry in entries:
        if not isinstance(entry, Metric):
            function = entry if callable(entry) else _function(entry)
            entry = Metric(get_callable_name(entry).strip("<>") if callable(entry) else entry)
            entry.function = function
        metrics.append(entry)
    return metrics
