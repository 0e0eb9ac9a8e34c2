"""Add the label check to a trainer."""

import copy
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from accelerate.utils import broadcast_object_list
from datasets import Dataset, IterableDataset
from torch.utils.data import DataLoader

from ...label_check import LabelCheckError, LabelReport
from ...label_check.findings import Findings, refusal
from ...label_check.overlap import overlap
from ...label_check.rendering import show
from ...label_check.scan import Scan
from ...label_check.subject import Subject
from ...label_check.watching import Watch
from ...rows import Renderer, Task
from ...rows.prepared import Mode, Prepared
from ...rows.reading.storage import Data
from ..isolation import forked_rng, stop_token_ids
from .rows import RowHooks, named_datasets, pipeline_of, prepare_media, renderer_of


_SECONDS = 1.5  # for the default check of all datasets
_MEDIA_ATTRIBUTES = [f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")]


@dataclass
class LabelState:
    """`findings` are those of the last `train()`. `watch` waits for the user's collator to be called."""

    findings: Findings = field(default_factory=Findings)
    watch: Watch | None = None


def _preparation(trainer: "LabelHooks", name: str, final: Data) -> Prepared:
    """Return how a dataset was prepared. One that was put in place afterwards is taken as it is."""
    is_own = not {"input_ids", "chosen_ids"} & set(getattr(final, "column_names", None) or ())
    prepared = pipeline_of(trainer).preparation_of(final)
    prepared = prepared or Prepared(
        name, renderer_of(trainer, trainer.processing_class, trainer.args), None, final, final
    )
    return replace(prepared, is_own=is_own) if prepared.mode is Mode.UNTOUCHED else prepared


def _subject(trainer: "LabelHooks", renderer: Renderer) -> Subject:
    config, task, tokenizer = trainer.model.config, pipeline_of(trainer).task, renderer.tokenizer
    trainer._set_signature_columns_if_needed()
    media_ids = {
        getattr(owner, name, None) for owner in (config, trainer.processing_class) for name in _MEDIA_ATTRIBUTES
    }
    return Subject(
        task=task,
        args=trainer.args,
        renderer=renderer,
        collator=trainer.data_collator,
        is_builtin=type(trainer.data_collator).__module__.startswith("trl.trainer."),
        columns=trainer._signature_columns if trainer.args.remove_unused_columns else None,
        vocab_size=config.get_text_config().vocab_size,
        stop_ids=[tokenizer.eos_token_id] if task is Task.REWARD else stop_token_ids(trainer.model, tokenizer),
        media_ids=[token for token in media_ids if isinstance(token, int)],
        masks_prompt=not renderer.trains_prompt or renderer.assistant_only,
        formatting_func=getattr(trainer, "_formatting_func", None),
    )


def _resolve(trainer: "LabelHooks", dataset: Data) -> tuple[str, Data]:
    """Return the name and the prepared form of a dataset that was asked for."""
    datasets, args = named_datasets(trainer), trainer.args
    if dataset is None or isinstance(dataset, str):
        for name in ("train",) if dataset is None else (f"eval_{dataset}", dataset):
            if name in datasets:
                return name, datasets[name]
        raise ValueError(f"The trainer has no dataset named {dataset!r}. It has {list(datasets)}.")
    if isinstance(dataset, dict):
        raise ValueError(f"`check_labels` takes one dataset at a time. Call it for each of {list(dataset)}.")
    for name, final in datasets.items():
        if dataset is final or dataset is _preparation(trainer, name, final).source:
            return name, final
    if trainer._is_vision_dataset:
        return "given", prepare_media(trainer, dataset, trainer.processing_class, args, "given")
    options = (args.packing, trainer._formatting_func) if pipeline_of(trainer).task is Task.SFT else ()
    return "given", trainer._prepare_dataset(dataset, trainer.processing_class, args, *options, "given")


def _enforce(trainer: "LabelHooks") -> LabelState:
    """Check and print on the main process, and stop every process if there are errors."""
    message, cause, reports = [""], None, []
    if trainer.is_world_process_zero():
        try:
            reports = trainer.show_labels()
            message = [refusal(reports)]
        except Exception as error:  # the other processes are waiting to hear
            message, cause = [f"The label check could not finish: {error}"], error
    if broadcast_object_list(message)[0]:
        raise LabelCheckError(message[0]) from cause
    return LabelState(Findings([finding for report in reports for finding in report.findings]))


def _watch(trainer: "LabelHooks") -> LabelState:
    datasets, state = named_datasets(trainer), LabelState()
    for name, final in datasets.items():
        prepared = _preparation(trainer, name, final)
        share = 1 if len(datasets) == 1 else 0.7 if name == "train" else 0.3 / (len(datasets) - 1)
        watch = Watch(_subject(trainer, prepared.renderer), name, prepared, _SECONDS * share, state.findings)
        watch.start()
        if name == "train" and not watch.subject.is_builtin:
            state.watch = watch
    return state


class LabelHooks(RowHooks):
    _trl_labels: LabelState | None = None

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
        with forked_rng(self.args.device):
            name, final = _resolve(self, dataset)
            prepared = _preparation(self, name, final)
            subject = _subject(self, prepared.renderer)
            if not subject.is_builtin:  # it may keep state, such as a random generator of its own
                shared = {id(item): item for item in (self, self.model, self.processing_class, subject.tokenizer)}
                with suppress(TypeError, RuntimeError):
                    subject.collator = copy.deepcopy(subject.collator, shared)
            report = Scan(subject, name, prepared).run(not self.args.disable_tqdm and self.is_world_process_zero())
        if name != "train" and self.train_dataset is not None:
            train = _preparation(self, "train", self.train_dataset).whole
            report.findings += filter(None, [overlap(train, prepared.whole, name, self.args)])
        if prepared.source is None and self._trl_rows and self._trl_rows.preparations:
            report.notes.append("This dataset was replaced after preparation: row numbers are those of the new one.")
        return report

    def show_labels(self) -> list[LabelReport]:
        """Print the report of the train dataset and of each eval dataset, and return them."""
        reports = []
        for dataset in named_datasets(self).values():
            reports.append(self.check_labels(dataset))
            show(reports[-1].render)
        return reports

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._trl_rows is None:
            return super().train(*args, **kwargs)
        # A trainer that is built on one of these makes its labels in a way of its own
        is_plain = self._name in ("SFT", "DPO", "Reward")
        if self.args.check_dataset_labels:
            self._trl_labels = _enforce(self)
        elif self.args.check_dataset_labels is None and is_plain and self.is_world_process_zero():
            self._trl_labels = _watch(self)
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        loader = super().get_train_dataloader()
        if self._trl_labels is not None and self._trl_labels.watch is not None:
            inner = getattr(loader, "base_dataloader", loader)
            inner.collate_fn = partial(self._trl_labels.watch, inner.collate_fn)
            self._trl_labels.watch = None
        return loader
