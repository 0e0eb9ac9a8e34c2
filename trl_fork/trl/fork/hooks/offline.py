"""The mixin of the trainers that learn from a dataset's own answers: SFT, DPO, reward and KTO."""

from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset
from torch.utils.data import DataLoader, Sampler
from transformers import PreTrainedModel, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput

from ..adapters.stacking import continue_adapter
from ..adapters.stops import add_stop_token, end_of_turn
from ..adapters.tokens import train_new_tokens
from ..checks.labels.rendering import show
from ..checks.labels.report import LabelReport
from ..data.layouts.reader import text_field_of
from ..data.layouts.storage import Data
from ..data.media.options import freeze_vision_tower, limit_media
from ..data.media.rows import Row
from ..data.task import Task
from ..evaluation.evaluator import evaluate_questions
from ..tokens.pipeline import Collation, RowPipeline
from ..tokens.positions import position_limit, refuse_long_rows
from ..tokens.render import Renderer
from ..tokens.turn_pipeline import TurnCollator, TurnPipeline, turn_pipeline
from .generation import Questions, questions_of
from .grouping import PrefixSampler, refuse_ungroupable
from .labels import LabelState, enforce, report_of, watch_sample
from .rows import named_datasets, renderer_of
from .steps import StepHooks


class OfflineHooks(StepHooks):
    """In a subclass that skipped trl's constructor there is no `_trl_rows`, and nothing here acts."""

    _trl_rows: RowPipeline | None = None
    _trl_labels: LabelState | None = None
    _trl_questions: Questions | None = None
    _is_vision_dataset = False

    def _trl_adapt(
        self,
        task: str,
        model: PreTrainedModel,
        peft_config: Any,
        dataset: Data,
        processing_class: Any,
        args: TrainingArguments,
        new_ids: list[int],
    ) -> tuple[PreTrainedModel, Any]:
        """Return the model, and the adapter that the trainer is to add to it. `new_ids` are tokens that were added."""
        limit_media(processing_class, getattr(args, "max_pixels", None), getattr(args, "video_fps", None))
        if getattr(args, "freeze_vision_tower", False):
            peft_config = freeze_vision_tower(model, peft_config)
        peft_config = train_new_tokens(task, model, peft_config, dataset, processing_class, args, new_ids)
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
        rows = RowPipeline(Task(task), Collation.of(collator, media_collator, processing_class, args))
        first = rows.survey(dataset, processing_class, args, media_collator is not None, is_formatted)
        self._trl_rows = turn_pipeline(rows, args, is_formatted) if getattr(args, "train_each_turn", False) else rows
        self._is_vision_dataset = rows.has_media
        if task in ("dpo", "kto") and isinstance(first.get("chosen", first.get("completion")), list):
            add_stop_token(model, end_of_turn(processing_class))
        return first

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for prepared in self._trl_rows.preparations if self._trl_rows else ():
            refuse_long_rows(prepared.whole, prepared.name, position_limit(self.model), self.args.max_length)
        if isinstance(self._trl_rows, TurnPipeline):
            renderer = renderer_of(self, self.processing_class, self.args)
            self.data_collator = TurnCollator(renderer, self.args.max_length, self.args.pad_to_multiple_of)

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

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._trl_rows is None or self._trl_rows.task is Task.KTO:
            return super().train(*args, **kwargs)
        # A trainer that is built on one of these makes its labels in a way of its own
        is_plain = self._name in ("SFT", "DPO", "Reward")
        if self.args.check_dataset_labels:
            self._trl_labels = enforce(self)
        elif self.args.check_dataset_labels is None and is_plain and self.is_world_process_zero():
            self._trl_labels = watch_sample(self)
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        if self._trl_rows is not None and getattr(self.args, "group_by_prefix", False):
            refuse_ungroupable(self.train_dataset, self.args)
        loader = super().get_train_dataloader()
        if self._trl_labels is not None and self._trl_labels.watch is not None:
            inner = getattr(loader, "base_dataloader", loader)
            inner.collate_fn = partial(self._trl_labels.watch, inner.collate_fn)
            self._trl_labels.watch = None
        return loader

    def _get_train_sampler(self, train_dataset: Dataset | None = None) -> Sampler[int] | None:
        if self._trl_rows is None or not getattr(self.args, "group_by_prefix", False):
            return super()._get_train_sampler(train_dataset)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return PrefixSampler(self.train_dataset, self._trl_rows.task, text_field_of(self.args), seed)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if self._trl_questions is None:
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        compute_metrics: Any = self.compute_metrics
        self.compute_metrics: Any = None
        try:
            output = super().evaluation_loop(dataloader, description, True, ignore_keys, metric_key_prefix)
        finally:
            self.compute_metrics = compute_metrics
        if self._trl_questions.current is None:
            return output
        result = evaluate_questions(
            self, Renderer(self.processing_class), self._trl_questions.current, metric_key_prefix
        )
        return EvalLoopOutput(
            result.predictions, result.label_ids, output.metrics | result.metrics, output.num_samples
        )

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
        output = evaluate_questions(self, Renderer(self.processing_class), questions, metric_key_prefix)
        self.control: Any = self.callback_handler.on_predict(self.args, self.state, self.control, output.metrics)
        return output
