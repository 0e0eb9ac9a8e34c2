"""Add the label check to a trainer."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from accelerate.utils import broadcast_object_list
from datasets import Dataset, IterableDataset
from torch.utils.data import DataLoader

from ...escaping import escape
from ...label_check import Finding, LabelCheckError, LabelReport
from ...label_check.overlap import overlap
from ...label_check.rendering import show
from ...label_check.scan import Scan
from ...label_check.subject import Subject
from ...label_check.watching import Watch
from ...rows import Renderer, Task
from ...rows.prepared import Mode, Prepared
from ..isolation import forked_rng, stop_token_ids
from .rows import RowHooks


_SECONDS = 1.5  # for the default check of all datasets
_MEDIA_ATTRIBUTES = [f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")]


class LabelHooks(RowHooks):
    _watch: Watch | None = None
    _label_findings: Sequence[list[Finding]] = ()  # of each dataset, in the last `train()`

    def _preparation(self, name: str, final: Any) -> Prepared:
        """How a dataset was prepared. One that was put in place afterwards is taken as it is."""
        known = next((item for item in self._preparations if item.final is final), None)
        is_own = not {"input_ids", "chosen_ids"} & set(getattr(final, "column_names", None) or ())
        prepared = known or Prepared(name, self._renderer(self.processing_class, self.args), None, final, final)
        return replace(prepared, is_own=is_own) if prepared.mode is Mode.UNTOUCHED else prepared

    def _stop_ids(self, renderer: Renderer) -> list[int]:
        if self._task is Task.REWARD:
            return [renderer.tokenizer.eos_token_id]
        return stop_token_ids(self.model, renderer.tokenizer)

    def _subject(self, prepared: Prepared) -> Subject:
        config = self.model.config
        self._set_signature_columns_if_needed()
        media_ids = {
            getattr(owner, name, None) for owner in (config, self.processing_class) for name in _MEDIA_ATTRIBUTES
        }
        return Subject(
            task=self._task,
            args=self.args,
            renderer=prepared.renderer,
            collator=self.data_collator,
            is_builtin=type(self.data_collator).__module__.startswith("trl.trainer."),
            columns=self._signature_columns if self.args.remove_unused_columns else None,
            vocab_size=config.get_text_config().vocab_size,
            stop_ids=self._stop_ids(prepared.renderer),
            media_ids=[token for token in media_ids if isinstance(token, int)],
            masks_prompt=not prepared.renderer.trains_prompt or prepared.renderer.assistant_only,
            formatting_func=getattr(self, "_formatting_func", None),
        )

    def _resolve(self, dataset: Any) -> tuple[str, Any]:
        """Return the name and the prepared form of a dataset that was asked for."""
        datasets = self._named_datasets()
        if dataset is None or isinstance(dataset, str):
            for name in ("train",) if dataset is None else (f"eval_{dataset}", dataset):
                if name in datasets:
                    return name, datasets[name]
            raise ValueError(f"The trainer has no dataset named {dataset!r}. It has {list(datasets)}.")
        if isinstance(dataset, dict):
            raise ValueError(f"`check_labels` takes one dataset at a time. Call it for each of {list(dataset)}.")
        for name, final in datasets.items():
            if dataset is final or dataset is self._preparation(name, final).source:
                return name, final
        if self._is_vision_dataset:
            return "given", self._prepare_media(dataset, self.processing_class, self.args, "given")
        options = (self.args.packing, self._formatting_func) if self._task is Task.SFT else ()
        return "given", self._prepare_dataset(dataset, self.processing_class, self.args, *options, "given")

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
            name, final = self._resolve(dataset)
            prepared = self._preparation(name, final)
            subject = self._subject(prepared)
            if not subject.is_builtin:  # it may keep state, such as a random generator of its own
                shared = {id(item): item for item in (self, self.model, self.processing_class, subject.tokenizer)}
                with suppress(TypeError, RuntimeError):
                    subject.collator = copy.deepcopy(subject.collator, shared)
            report = Scan(subject, name, prepared).run(not self.args.disable_tqdm and self.is_world_process_zero())
        if name != "train" and self.train_dataset is not None:
            train = self._preparation("train", self.train_dataset).whole
            report.findings += filter(None, [overlap(train, prepared.whole, name, self.args)])
        if prepared.source is None and self._preparations:
            report.notes.append("This dataset was replaced after preparation: row numbers are those of the new one.")
        return report

    def show_labels(self) -> list[LabelReport]:
        """Print the report of the train dataset and of each eval dataset, and return them."""
        reports = []
        for dataset in self._named_datasets().values():
            reports.append(self.check_labels(dataset))
            show(reports[-1].render)
        return reports

    def _enforce_labels(self) -> None:
        """Check and print on the main process, and stop every process if there are errors."""
        message, cause = [""], None
        if self.is_world_process_zero():
            try:
                reports = self.show_labels()
                self._label_findings = [report.findings for report in reports]
                errors = [finding for report in reports for finding in report.errors]
                lines = [escape(f"- {item.dataset} dataset: {item.summary()}. {item.message}") for item in errors]
                if errors:
                    accept = f"accept_label_findings={list(dict.fromkeys(item.code for item in errors))}"
                    message = ["\n".join(["The label check found errors:", *lines, f"To train anyway, set {accept}."])]
            except Exception as error:  # the other processes are waiting to hear
                message, cause = [f"The label check could not finish: {error}"], error
        if broadcast_object_list(message)[0]:
            raise LabelCheckError(message[0]) from cause

    def _watch_labels(self) -> None:
        datasets, self._label_findings = self._named_datasets(), []
        for name, final in datasets.items():
            prepared = self._preparation(name, final)
            share = 1 if len(datasets) == 1 else 0.7 if name == "train" else 0.3 / (len(datasets) - 1)
            watch = Watch(self._subject(prepared), name, prepared, _SECONDS * share)
            watch.start()
            self._label_findings.append(watch.findings)
            if name == "train" and not watch.subject.is_builtin:
                self._watch = watch

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._collation is None:
            return super().train(*args, **kwargs)
        # A trainer that is built on one of these makes its labels in a way of its own
        is_plain = self._name in ("SFT", "DPO", "Reward")
        if self.args.check_dataset_labels:
            self._enforce_labels()
        elif self.args.check_dataset_labels is None and is_plain and self.is_world_process_zero():
            self._watch_labels()
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        loader = super().get_train_dataloader()
        if self._watch is not None:
            inner = getattr(loader, "base_dataloader", loader)
            inner.collate_fn = partial(self._watch, inner.collate_fn)
        self._watch = None
        return loader
