"""The mixin of the trainers that learn from their own completions: GRPO and RLOO."""

import weakref
from functools import cached_property
from typing import Any

from torch import Tensor

from ..checks.labels.prompts import prompt_report
from ..checks.labels.report import LabelReport, show
from ..checks.run.watch import Rollout
from ..common.findings import Findings
from ..data.dataset import Datasets, by_name
from .prompts import Prompts
from .steps import StepHooks


class OnlineHooks(StepHooks):
    @cached_property
    def _trl_prompts(self) -> Prompts:
        return Prompts(weakref.proxy(self))  # so that `del trainer` frees the model at once

    def evaluate(self, eval_dataset: Datasets | str = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        held = by_name(self.eval_dataset).values()
        is_new = not isinstance(eval_dataset, dict) and all(eval_dataset is not item for item in held)
        if self._trl_prompts.has_read and is_new and eval_dataset is not self.train_dataset:
            eval_dataset = self._trl_prompts.read(eval_dataset, "eval", self.processing_class, self.args)
        return super().evaluate(eval_dataset, *args, **kwargs)

    def _trl_order(self, keys: Tensor, steps: Tensor, row_numbers: Tensor) -> Tensor:
        """Return what to sort a generation batch by: the trainer's `keys`, or what keeps a prompt's rows together."""
        # These losses depend on which rows meet in a batch
        is_batchwise = getattr(self, "loss_type", None) == "bnpo" or getattr(self, "top_entropy_quantile", 1.0) < 1.0
        is_batchwise = is_batchwise or self.aux_loss_enabled or getattr(self, "_entropy_bonus_enabled", False)
        # So do the logged means, if some rows count for nothing
        is_batchwise = is_batchwise or self.args.mask_truncated_completions
        sorts_itself = self.args.max_tokens_per_pass is not None
        if is_batchwise or sorts_itself or not self.args.prefix_sharing:
            return keys
        return steps * len(keys) + row_numbers.to(keys.device)

    def show_labels(self) -> list[LabelReport]:
        """Print the first prompt of each dataset as the model gets it, with the findings, and return the reports."""
        reports, encoder = [], self._trl_prompts.encoder(self.processing_class, self.args)
        for name, dataset in (by_name(self.train_dataset, "train") | by_name(self.eval_dataset)).items():
            findings = self._trl_prompts.findings.get(name) or Findings(name)
            reports.append(prompt_report(dataset, encoder, findings, self.args.check_labels_max_rows))
            show(reports[-1].render)
        return reports

    def _trl_row_findings(self) -> list[Findings]:
        return list(self._trl_prompts.findings.values())

    def _trl_check(self) -> None:
        has_prompts = self._trl_prompts.has_read and getattr(self, "rollout_func", None) is None
        if self.args.check_dataset_labels and has_prompts and self.is_world_process_zero():
            self.show_labels()
        super()._trl_check()

    def _trl_last_rollout(self) -> Rollout | None:
        metrics = {name: values[-1] for name, values in self._metrics["train"].items() if values}
        if not metrics.keys() >= {"reward", "frac_reward_zero_std", "completions/clipped_ratio"}:
            return None
        unfinished = metrics["completions/clipped_ratio"]
        has_signal = metrics["frac_reward_zero_std"] < 1 and any(self._logs["advantages"])
        is_masked = self.args.mask_truncated_completions and unfinished == 1
        return Rollout(metrics["reward"], has_signal and not is_masked, unfinished, metrics.get("kl"))
