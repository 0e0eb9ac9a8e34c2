"""Generating in `evaluate`."""

import json
from dataclasses import dataclass, field
from typing import Any

from ..base_config import _BaseConfig


@dataclass
class GenerationOptions(_BaseConfig):
    predict_with_generate: bool = field(
        default=False,
        metadata={
            "help": "Whether `evaluate` and `predict` generate from each row's prompt and score the text. "
            "`compute_metrics` then gets generated and reference token ids."
        },
    )
    generation_kwargs: dict[str, Any] | str | None = field(
        default=None,
        metadata={
            "help": "Options of `GenerationConfig`. By default, decoding is greedy, stops on the model's stop "
            "tokens, and makes at most 256 new tokens. The checkpoint's other generation settings are not "
            "used."
        },
    )
    generation_metrics: list[str] | None = field(
        default=None,
        metadata={
            "help": "Any of `exact_match` (the default), `chrf`, `bleu` and `rouge_l`, or a function (or its import "
            "path) of the predictions, the references and, by keyword, the rows' other columns."
        },
    )
    generation_max_samples: int | None = field(
        default=None,
        metadata={
            "help": "Number of rows, from the start of each eval dataset, to generate for. If `None`, all of them."
        },
    )

    def __post_init__(self) -> None:
        if isinstance(self.generation_kwargs, str):
            self.generation_kwargs = json.loads(self.generation_kwargs)
        super().__post_init__()
