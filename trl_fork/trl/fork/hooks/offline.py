"""The mixin of the trainers that learn from a dataset's own answers: SFT, DPO, reward and KTO."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch.utils.data import DataLoader, Sampler
from transformers import PreTrainedModel, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput

from ..adapters.stacking import continue_adapter
from ..adapters.tokens import add_stop_token, end_of_turn, train_new_tokens
from ..checks.labels.report import LabelReport, show
from ..common.findings import Findings, refuse
from ..common.isolation import on_first_process, swapped
from ..data.dataset import Data, Row, undecoded
from ..data.example import TEXT_COLUMNS
from ..data.groups import group_of
from ..data.layouts.reader import Reader, text_field_of
from ..data.media.options import freeze_vision_tower, limit_media
from ..data.media.rows import MEDIA_COLUMNS
from ..data.task import Task
from ..evaluation.evaluator import evaluate_questions
from ..evaluation.responses import keep_response_format
from ..tokens.encoder import Encoder
from ..tokens.fitting import positions_for
from ..tokens.pipeline import Collation, RowPipeline
from ..tokens.render import Renderer
from .defaults import read_rows_as_checkpoint_did
from .generation import Questions, questions_of
from .labels import is_builtin, report_of, row_rules, watched
from .rows import named_datasets, pipeline_of
from .steps import StepHooks


class PrefixSampler(Sampler[int]):
    """Gives each row once an epoch. The order depends on the seed and the epoch alone, so a run can be resumed."""

    def __init__(self, dataset: Dataset, text_field: str, seed: int) -> None:
        self.seed, self.epoch, self.size = seed, 0, len(dataset)
        names = [name for name in dataset.column_names if name in (*TEXT_COLUMNS, *MEDIA_COLUMNS, text_field)]
        rows = undecoded(dataset.select_columns(names or dataset.column_names)).with_format(None)
        groups: dict[int, list[int]] = {}
        for index, row in enumerate(rows):
            groups.setdefault(group_of(row, text_field), []).append(index)
        self.groups = list(groups.values())

    def __len__(self) -> int:
        return self.size

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        for number in torch.randperm(len(self.groups), generator=generator).tolist():
            group = self.groups[number]
            yield from (group[place] for place in torch.randperm(len(group), generator=generator).tolist())


def refuse_ungroupable(dataset: object, args: TrainingArguments) -> None:
    if not isinstance(dataset, Dataset) or getattr(args, "packing", False):
        raise ValueError("`group_by_prefix` reorders the rows of a `Dataset`. It cannot take a stream, or `packing`.")
    if args.train_sampling_strategy != "random":
        raise ValueError("`group_by_prefix` sets the order of the rows. Leave `train_sampling_strategy` unset.")


class OfflineHooks(StepHooks):
    """In a subclass that skipped trl's constructor there is no `_trl_rows`, and nothing here acts."""

    _trl_rows: RowPipeline | None = None
    _trl_questions: Questions | None = None
    _is_vision_dataset = False

    def _trl_adapt(
        self,
        model: PreTrainedModel,
        peft_config: Any,
        dataset: Data,
        processing_class: Any,
        args: TrainingArguments,
        new_ids: list[int],
    ) -> tuple[PreTrainedModel, Any]:
        """Return the model, and the adapter that the trainer is to add to it. `new_ids` are tokens that were added."""
        limit_media(
            processing_class, model.config, getattr(args, "max_pixels", None), getattr(args, "video_fps", None)
        )
        if getattr(args, "freeze_vision_tower", False):
            peft_config = freeze_vision_tower(model, peft_config)
        rows = pipeline_of(self)
        if not rows.collation.is_skipped:
            with suppress(ValueError):  # preparation raises it again
                dataset = rows.read(dataset, "train", args)[0].dataset
        encoder = Encoder(rows.task, Renderer(processing_class), text_field_of(args), args.system_prompt)
        self._trl_setup = Findings.of(args, "eval")
        peft_config = train_new_tokens(model, peft_config, dataset, encoder, args, new_ids, self._trl_setup)
        return continue_adapter(model, peft_config)

    def _trl_survey(
        self,
        task: str,
        model: PreTrainedModel,
        dataset: Data,
        processing_class: Any,
        args: TrainingArguments,
        collator: object = None,
        media_collator: type | None = None,
        is_formatted: bool = False,
    ) -> Row:
        """Make the trainer's pipeline, and return the first row of the train dataset as it will be read."""
        read_rows_as_checkpoint_did(args)
        collation = Collation.of(collator, media_collator, processing_class, args)
        reader, positions = Reader.of(task, args, processing_class), positions_for(model, args.max_length)
        reader = replace(reader, sees_images=reader.sees_images and not collation.gets_all)
        rows = self._trl_rows = RowPipeline(Task(task), collation, reader, positions, is_formatted)
        first = rows.survey(dataset, processing_class, args, media_collator is not None)
        self._is_vision_dataset = rows.has_media
        if task in ("dpo", "kto") and isinstance(first.get("chosen", first.get("completion")), list):
            add_stop_token(model, end_of_turn(processing_class))
        if "tools" in first and task != "reward":
            keep_response_format(Renderer(processing_class))
        if self._name in ("SFT", "DPO", "Reward", "KTO"):  # one that is built on these makes its labels in its own way
            rows.rules_for = partial(row_rules, model, is_builtin(collator), args)
        return first

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        rows = self._trl_rows
        if rows is not None and rows.collation.is_default and rows.collation.encodes and rows.preparations:
            collator = getattr(self.data_collator, "media_collator", None) or self.data_collator
            collator._trl_screen = rows.collating_screen(self.args)

    def _trl_row_findings(self) -> list[Findings]:
        rows, datasets = self._trl_rows, named_datasets(self).values()
        return [prepared.findings for prepared in filter(None, map(rows.preparation_of, datasets))] if rows else []

    def _trl_check(self) -> None:
        if self._trl_rows is not None and self._trl_rows.task is not Task.KTO and self.args.check_dataset_labels:
            on_first_process(lambda: refuse(item for report in self.show_labels() for item in report.findings))
        super()._trl_check()

    def check_labels(self, dataset: Dataset | IterableDataset | str | None = None) -> LabelReport:
        """
        Runs a dataset through the data collator and reports on what the model would train on.

        Args:
            dataset ([`~datasets.Dataset`], [`~datasets.IterableDataset`] or `str`, *optional*):
                Dataset to check, or the name of one of the trainer's (`"eval"`, or a key of `eval_dataset`). If
                `None`, the train dataset.

        Returns:
            [`~label_check.LabelReport`]: The first sample, the totals and the findings. Print it to read it.
        """
        return report_of(self, dataset)

    def show_labels(self) -> list[LabelReport]:
        """Print the report of the train dataset and of each eval dataset, and return them."""
        reports = []
        for dataset in named_datasets(self).values():
            reports.append(self.check_labels(dataset))
            show(reports[-1].render)
        return reports

    def get_train_dataloader(self) -> DataLoader:
        if self._trl_rows is not None and getattr(self.args, "group_by_prefix", False):
            refuse_ungroupable(self.train_dataset, self.args)
        loader = super().get_train_dataloader()
        if self._trl_rows is not None:
            inner = getattr(loader, "base_dataloader", loader)
            inner.collate_fn = watched(self, inner.collate_fn)
        return loader

    def _get_train_sampler(self, train_dataset: Dataset | None = None) -> Sampler[int] | None:
        if self._trl_rows is None or not getattr(self.args, "group_by_prefix", False):
            return super()._get_train_sampler(train_dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return PrefixSampler(self.train_dataset, text_field_of(self.args), seed)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if (questions := self._trl_questions) is None:
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        with swapped(self, compute_metrics=None):
            output = super().evaluation_loop(dataloader, description, True, ignore_keys, metric_key_prefix)
        if questions.current is None:
            return output
        result = evaluate_questions(self, questions.current, metric_key_prefix)
        return EvalLoopOutput(*result[:2], output.metrics | result.metrics, output.num_samples)

    def predict(
        self, test_dataset: Data, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        if self._trl_questions is None:
            return super().predict(test_dataset, ignore_keys, metric_key_prefix)
        if (self.is_deepspeed_enabled or self.is_fsdp_enabled) and not self.accelerator._models:
            raise ValueError(
                "With DeepSpeed or FSDP, call `train` or `evaluate` before `predict`: they shard the model."
            )
        questions = questions_of(self, test_dataset, metric_key_prefix, to_evaluate=False)
        output = evaluate_questions(self, questions, metric_key_prefix)
        self.control: Any = self.callback_handler.on_predict(self.args, self.state, self.control, output.metrics)
        return output
