"""Have a trainer's run watched."""

import weakref
from typing import Any

from transformers import PreTrainedModel, Trainer

from ...label_check import Finding
from ...label_check.overlap import overlap
from ...rows.reading.storage import Data, by_name
from ...run_check.setup import setup_faults
from ...run_check.watch import Rollout, RunWatch


_OVERLAP_SECONDS = 1.0


def whole_dataset(trainer: Trainer, dataset: Data) -> Data:
    """Return one of a trainer's datasets with no row dropped, and so with the user's row numbers."""
    rows = getattr(trainer, "_trl_rows", None)
    prepared = rows and rows.preparation_of(dataset)
    return prepared.whole if prepared else dataset


class RunHooks(Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        weak = weakref.proxy(self)  # so that `del trainer` frees the model at once
        self._trl_watch = RunWatch(weak, lambda: weak._trl_first_findings(), lambda: weak._trl_last_rollout())
        if hasattr(self.args, "check_dataset_labels"):
            self.add_callback(self._trl_watch)

    @property
    def run_findings(self) -> list[Finding]:
        """What was found in the last `train()`, on the main process, apart from the label check's findings."""
        return self._trl_watch.findings.items

    def _trl_first_findings(self) -> list[Finding]:
        model: PreTrainedModel = getattr(self, "policy_model", self.model)
        rates = [group.get("initial_lr", group["lr"]) for group in self.optimizer.param_groups]
        faults = setup_faults(model, self.args, max(float(rate or 0) for rate in rates))
        findings = [Finding.of(fault, None, "train", self.args) for fault in faults]
        evals = by_name(self.eval_dataset)
        for name, dataset in evals.items():
            seconds = _OVERLAP_SECONDS / len(evals)
            both = whole_dataset(self, self.train_dataset), whole_dataset(self, dataset)
            findings += filter(None, [overlap(*both, name, self.args, seconds)])
        return findings

    def _trl_last_rollout(self) -> Rollout | None:
        return None
