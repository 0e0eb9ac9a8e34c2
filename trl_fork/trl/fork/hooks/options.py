"""The config fields that the fork adds. Each config has one of these classes as a base."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import trl
from trl.trainer.base_config import _BaseConfig

from ..common.findings import EFFECTS
from ..common.options import option


BARE_FLAG = {"nargs": "?", "const": True}  # or a flag whose default is `None` would need a value


def template_path(name: str | None) -> str | None:
    """A name such as `qwen2_5` stands for the chat template that trl ships under it."""
    shipped = Path(trl.__file__).parent / "chat_templates" / f"{str(name).removesuffix('.jinja')}.jinja"
    return str(shipped) if name and not Path(name).exists() and shipped.is_file() else name


@dataclass
class RowOptions(_BaseConfig):
    """Of every trainer that reads the public layouts."""

    dataset_columns: dict[str, Any] | str | None = option(
        None,
        "For a column name that trl knows, the dataset's column that holds it, such as `{'prompt': "
        "'frage'}`. `None` leaves a column out.",
    )
    skip_bad_rows: bool = option(
        False, "Whether to train on the rest of a dataset with bad rows, which go to skipped_rows.jsonl."
    )
    resume_anyway: bool = option(
        False, "Whether to resume a checkpoint although the data, the batch size or the seed have changed."
    )
    system_prompt: str | None = field(default=None, init=False)  # a command's flag of that name sets it

    def __post_init__(self) -> None:
        if isinstance(self.dataset_columns, str):
            self.dataset_columns = json.loads(self.dataset_columns)
        super().__post_init__()


@dataclass
class RunOptions(RowOptions):
    """Of the seven main trainers."""

    check_dataset_labels: bool | None = option(
        None,
        "If `None`, every row is checked, and errors stop the run. If `True`, the report is printed too. If "
        "`False`, nothing is checked.",
        **BARE_FLAG,
    )
    accept_label_findings: list[str] | None = option(
        None, "Codes of findings, such as `'eos_not_trained'`, that neither stop training nor are warned of."
    )
    check_labels_max_rows: int | None = option(
        None,
        "Number of rows that the label report adds up. If `None`, every row, but "
        "10,000 of a stream and 200 of a dataset with images.",
    )
    prefix_sharing: bool | None = option(
        None,
        "Whether to run each batch as one row without padding, in which any prefix that sequences share, "
        "images included, is computed once. The results are the same. A model for which they would not "
        "be is refused. If `None`, it is on with `max_tokens_per_pass`, where it is exact.",
        **BARE_FLAG,
    )
    max_tokens_per_pass: int | str | None = option(
        None,
        'A number, or "auto" to measure what fits. The rows of each optimizer step are sorted by prefix, '
        "and run in as few passes as hold this many distinct tokens each. The results are the same.",
    )

    def _read_checks(self) -> None:
        if isinstance(self.accept_label_findings, str):
            self.accept_label_findings = [self.accept_label_findings]
        if unknown := [code for code in self.accept_label_findings or () if code not in EFFECTS]:
            raise ValueError(f"Unknown codes in `accept_label_findings`: {unknown}. The codes are {list(EFFECTS)}.")
        if self.check_labels_max_rows is not None and self.check_labels_max_rows < 1:
            raise ValueError(f"`check_labels_max_rows` must be at least 1, got {self.check_labels_max_rows}.")

    def _read_budget(self) -> None:
        given = self.max_tokens_per_pass
        finds_size: bool = self.auto_find_batch_size  # type: ignore[has-type]
        self.asks_for_retry = given is not None or finds_size
        # Where a step cannot be run again, only the offline trainers can start over with a smaller batch
        self.auto_find_batch_size = finds_size and hasattr(self, "max_length")
        if self.prefix_sharing is None:
            self.prefix_sharing = given is not None
        if given is None:
            return
        if str(given).lower() == "auto":
            self.max_tokens_per_pass = "auto"
        elif str(given).isdecimal() and int(given) > 0:
            self.max_tokens_per_pass = int(given)
        else:
            raise ValueError(f'`max_tokens_per_pass` must be at least 1, or "auto". Got {given!r}.')

    def __post_init__(self) -> None:
        self._read_checks()
        self._read_budget()
        super().__post_init__()


@dataclass
class _ShuffledOptions(RunOptions):
    group_by_prefix: bool = option(
        False,
        "Whether the rows with a common prompt or image follow each other, so that they meet in a batch. "
        "The groups are shuffled, and each row appears once an epoch.",
    )


@dataclass
class RewardOptions(_ShuffledOptions):
    special_tokens: list[str] | None = option(
        None,
        "Tokens to add to the vocabulary, such as those of a `.jinja` chat template. With a LoRA, their "
        "embedding rows are trained too.",
    )

    def __post_init__(self) -> None:
        self.chat_template_path: str | None = template_path(self.chat_template_path)
        super().__post_init__()


@dataclass
class _AnswerOptions(_ShuffledOptions):
    max_pixels: int | None = option(
        None,
        "Largest number of pixels in an image or a video frame after resizing. It is set on the "
        "processor, and so is saved with the model. Supported for the Qwen-VL, Idefics3 and SmolVLM "
        "families.",
    )
    video_fps: float | None = option(
        None, "Frames per second to sample from video files. If `None`, the processor's own setting applies."
    )
    freeze_vision_tower: bool = option(
        False,
        "Whether to keep the vision encoder of a vision-language model fixed. A `peft_config` then adds "
        "no adapter to it.",
    )
    predict_with_generate: bool = option(
        False,
        "Whether `evaluate` and `predict` generate from each row's prompt and score the text. "
        "`compute_metrics` then gets generated and reference token ids.",
    )
    generation_kwargs: dict[str, Any] | str | None = option(
        None,
        "Options of `GenerationConfig`. By default, decoding is greedy, stops on the model's stop "
        "tokens, and makes at most 256 new tokens. The checkpoint's other generation settings are not "
        "used.",
    )
    generation_metrics: list[str] | None = option(
        None,
        "Any of `exact_match` (the default), `chrf`, `bleu` and `rouge_l`, or a function (or its import "
        "path) of the predictions, the references and, by keyword, the rows' other columns.",
    )
    generation_max_samples: int | None = option(
        None, "Number of rows, from the start of each eval dataset, to generate for. If `None`, all of them."
    )

    def __post_init__(self) -> None:
        if isinstance(self.generation_kwargs, str):
            self.generation_kwargs = json.loads(self.generation_kwargs)
        super().__post_init__()


@dataclass
class DPOOptions(_AnswerOptions):
    assistant_only_loss: bool | None = option(
        None, "Unless it is `False`, tool results and user turns inside an answer are not scored.", **BARE_FLAG
    )


@dataclass
class SFTOptions(_AnswerOptions, RewardOptions):
    train_each_turn: bool | None = option(
        None,
        "Whether to train each assistant turn after exactly the tokens that the chat template gives as its "
        "prompt. If `None`, only in the conversations that would otherwise lose something.",
        **BARE_FLAG,
    )
