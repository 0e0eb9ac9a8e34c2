"""Add the label check to a trainer."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any

from accelerate.utils import broadcast_object_list
from datasets import Dataset, IterableDataset
from jinja2 import TemplateError
from transformers import Trainer

from ..chat_template_utils import get_chat_template_end_of_turn_token_id
from ..escaping import escape
from ..label_check import LabelCheckError, LabelReport
from ..label_check.codes import CODES
from ..label_check.rendering import show
from ..label_check.scan import Scan
from ..label_check.subject import Subject
from ..label_check.watching import Watch
from ..rows.judging import Judge
from ..rows.preparation import Mode, Prepared, Preparer
from .isolation import forked_rng, stop_token_ids


_SECONDS = 1.5  # for the default check of all datasets
_MEDIA_ATTRIBUTES = [f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")]


def check_label_options(args: Any) -> None:
    if isinstance(args.accept_label_findings, str):
        args.accept_label_findings = [args.accept_label_findings]
    if unknown := [code for code in args.accept_label_findings or () if code not in CODES]:
        raise ValueError(f"Unknown codes in `accept_label_findings`: {unknown}. The codes are {list(CODES)}.")
    if args.check_labels_max_rows is not None and args.check_labels_max_rows < 1:
        raise ValueError(f"`check_labels_max_rows` must be at least 1, got {args.check_labels_max_rows}.")


class LabelHooks(Trainer):
    """Remembers how the trainer prepared each of its datasets, which is what leads back to the user's rows."""

    _rows: Preparer
    _preparations: tuple[Prepared, ...] = ()
    _watch: Watch | None = None

    def _remember(self, prepared: Prepared) -> None:
        if hasattr(self, "train_dataset"):  # after construction, keep only what the trainer still holds
            held = [id(dataset) for dataset in self._named_datasets().values()]
            self._preparations = tuple(item for item in self._preparations if id(item.final) in held)
        self._preparations += (prepared,)

    def _named_datasets(self) -> dict[str, Any]:
        evals = self.eval_dataset
        named = {f"eval_{name}": item for name, item in evals.items()} if isinstance(evals, dict) else {"eval": evals}
        return {name: item for name, item in {"train": self.train_dataset, **named}.items() if item is not None}

    def _preparation(self, name: str, final: Any) -> Prepared:
        """How a dataset was prepared. One that was put in place afterwards is taken as it is."""
        known = next((item for item in self._preparations if item.final is final), None)
        rows = self._rows
        is_own = not {"input_ids", "chosen_ids"} & set(getattr(final, "column_names", None) or ())
        judge = Judge(rows.task, rows.encoder, None, name)
        prepared = known or Prepared(name, Mode.UNTOUCHED, rows.encoder, judge, None, final, final)
        return replace(prepared, is_own=is_own) if prepared.mode is Mode.UNTOUCHED else prepared

    def _stop_ids(self) -> list[int]:
        encoder = self._rows.encoder
        if self._rows.task == "reward":
            return [encoder.tokenizer.eos_token_id]
        stops = stop_token_ids(self.model, encoder.tokenizer)
        if self._rows.task == "dpo":  # SFT has added it to the model's
            with suppress(TemplateError, ValueError):
                stops.append(get_chat_template_end_of_turn_token_id(encoder.processing_class) or stops[0])
        return list(dict.fromkeys(stops))

    def _subject(self, prepared: Prepared) -> Subject:
        rows, config = self._rows, self.model.config
        self._set_signature_columns_if_needed()
        media_ids = {
            getattr(owner, name, None) for owner in (config, self.processing_class) for name in _MEDIA_ATTRIBUTES
        }
        return Subject(
            task=rows.task,
            args=self.args,
            encoder=prepared.encoder,
            collator=self.data_collator,
            is_builtin=type(self.data_collator).__module__.startswith(f"{__package__}."),
            columns=self._signature_columns if self.args.remove_unused_columns else None,
            vocab_size=config.get_text_config().vocab_size,
            stop_ids=self._stop_ids(),
            media_ids=[token for token in media_ids if isinstance(token, int)],
            masks_prompt=not rows.encoder.trains_prompt or rows.encoder.assistant_only,
            formatting_func=rows.formatting_func,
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
        options = (self.args.packing, self._rows.formatting_func) if self._rows.task == "sft" else ()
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
                errors = [finding for report in self.show_labels() for finding in report.errors]
                lines = [escape(f"- {item.dataset} dataset: {item.summary()}. {item.message}") for item in errors]
                if errors:
                    accept = f"accept_label_findings={list(dict.fromkeys(item.code for item in errors))}"
                    message = ["\n".join(["The label check found errors:", *lines, f"To train anyway, set {accept}."])]
            except Exception as error:  # the other processes are waiting to hear
                message, cause = [f"The label check could not finish: {error}"], error
        if broadcast_object_list(message)[0]:
            raise LabelCheckError(message[0]) from cause

    def _watch_labels(self) -> None:
        datasets = self._named_datasets()
        for name, final in datasets.items():
            prepared = self._preparation(name, final)
            share = 1 if len(datasets) == 1 else 0.7 if name == "train" else 0.3 / (len(datasets) - 1)
            watch = Watch(self._subject(prepared), name, prepared, _SECONDS * share)
            watch.start()
            if name == "train" and not watch.subject.is_builtin:
                self._watch = watch

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # A trainer that is built on one of these makes its labels in a way of its own
        is_plain = self._name in ("SFT", "DPO", "Reward")
        if self.args.check_dataset_labels:
            self._enforce_labels()
        elif self.args.check_dataset_labels is None and is_plain and self.is_world_process_zero():
            self._watch_labels()
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        collator: Any = self.data_collator
        watch, self._watch = self._watch, None
        self.data_collator: Any = watch or collator
        try:
            return super().get_train_dataloader()
        finally:
            self.data_collator = collator
