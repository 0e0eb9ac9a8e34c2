"""The label check, as `SFTTrainer` uses it."""

from typing import Any

from accelerate.utils import broadcast_object_list

from ..trainer.isolation import forked_rng
from .codes import CODES
from .rendering import escape, show, summary
from .report import LabelCheckError, LabelReport
from .sources import Preparation


class LabelChecker:
    """Remembers how the trainer prepared each of its datasets, which is what leads back to the user's rows."""

    def __init__(self, trainer: Any, args: Any) -> None:
        if isinstance(args.accept_label_findings, str):
            args.accept_label_findings = [args.accept_label_findings]
        if unknown := [code for code in args.accept_label_findings or () if code not in CODES]:
            raise ValueError(f"Unknown codes in `accept_label_findings`: {unknown}. The codes are {list(CODES)}.")
        if args.check_labels_max_rows is not None and args.check_labels_max_rows < 1:
            raise ValueError(f"`check_labels_max_rows` must be at least 1, got {args.check_labels_max_rows}.")
        self.trainer = trainer
        self.preparations: list[Preparation] = []

    def remember(self, source: Any, labelled: Any, final: Any, packed: bool) -> None:
        if hasattr(self.trainer, "train_dataset"):  # after construction, keep only what the trainer still holds
            held = [id(dataset) for dataset in self._datasets().values()]
            self.preparations = [item for item in self.preparations if id(item.final) in held]
        self.preparations.append(Preparation(source, labelled, final, packed))

    def _datasets(self) -> dict[str, Any]:
        evals = self.trainer.eval_dataset
        named = {f"eval_{name}": item for name, item in evals.items()} if isinstance(evals, dict) else {"eval": evals}
        return {
            name: item for name, item in {"train": self.trainer.train_dataset, **named}.items() if item is not None
        }

    def _preparation(self, final: Any) -> Preparation | None:
        return next((item for item in self.preparations if item.final is final), None)

    def _resolve(self, dataset: Any) -> tuple[str, Any]:
        """Return the name and the prepared form of a dataset that was asked for."""
        trainer, datasets = self.trainer, self._datasets()
        if dataset is None or isinstance(dataset, str):
            for name in ("train",) if dataset is None else (f"eval_{dataset}", dataset):
                if name in datasets:
                    return name, datasets[name]
            raise ValueError(f"The trainer has no dataset named {dataset!r}. It has {list(datasets)}.")
        if isinstance(dataset, dict):
            raise ValueError(f"`check_labels` takes one dataset at a time. Call it for each of {list(dataset)}.")
        for name, final in datasets.items():
            if dataset is final or dataset is getattr(self._preparation(final), "source", None):
                return name, final
        if trainer._skip_prepare_dataset:
            return "given", dataset
        args = trainer.args
        return "given", trainer._prepare_dataset(
            dataset, trainer.processing_class, args, args.packing, trainer._formatting_func, "given"
        )

    def check(self, dataset: Any) -> LabelReport:
        from .scan import Scan  # it needs the collators of `sft_trainer`, which imports this module

        with forked_rng(self.trainer.args.device):
            name, final = self._resolve(dataset)
            preparation = self._preparation(final)
            report = Scan(self.trainer, name, final, preparation).run()
        if preparation is None and not self.trainer._skip_prepare_dataset:
            report.notes.append("This dataset was replaced after preparation: row numbers are those of the new one.")
        return report

    def show_all(self) -> list[LabelReport]:
        reports = []
        for dataset in self._datasets().values():
            reports.append(self.check(dataset))
            show(reports[-1])
        return reports

    def enforce(self) -> None:
        """Check and print on the main process, and stop every process if there are errors."""
        message, cause = [""], None
        if self.trainer.is_world_process_zero():
            try:
                errors = [finding for report in self.show_all() for finding in report.errors]
                lines = [escape(f"- {item.dataset} dataset: {summary(item)}. {item.message}") for item in errors]
                if errors:
                    accept = f"accept_label_findings={list(dict.fromkeys(item.code for item in errors))}"
                    message = ["\n".join(["The label check found errors:", *lines, f"To train anyway, set {accept}."])]
            except Exception as error:  # the other processes are waiting to hear
                message, cause = [f"The label check could not finish: {error}"], error
        if broadcast_object_list(message)[0]:
            raise LabelCheckError(message[0]) from cause
