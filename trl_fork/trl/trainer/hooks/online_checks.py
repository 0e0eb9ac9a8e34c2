"""The checks of GRPO and RLOO: of their prompts before the run, and of their rollouts during it."""

from datasets import Dataset
from transformers import Trainer

from ...label_check import Finding, LabelReport
from ...label_check.prompts import PromptScan
from ...label_check.reading import file_findings
from ...label_check.rendering import show
from ...label_check.sources import STREAM_ROWS
from ...rows import Renderer
from ...rows.reading.storage import Data, by_name, column_names, is_readable
from ...run_check.watch import Rollout
from .run import RunHooks


_SAMPLE_ROWS = 256


def _scan(trainer: Trainer, dataset: Data, name: str, max_rows: int) -> LabelReport:
    renderer = Renderer(trainer.processing_class, getattr(trainer, "chat_template", None))
    kwargs = {"tools": getattr(trainer, "tools", None) or None} | trainer.chat_template_kwargs
    return PromptScan(renderer, trainer.args, kwargs).run(
        dataset, name, trainer.args.check_labels_max_rows or max_rows
    )


class OnlineCheckHooks(RunHooks):
    def show_labels(self) -> list[LabelReport]:
        """Print the first prompt of each dataset as the model gets it, with the findings, and return the reports."""
        reports = []
        for name, dataset in (by_name(self.train_dataset, "train") | by_name(self.eval_dataset)).items():
            report = _scan(self, dataset, name, len(dataset) if isinstance(dataset, Dataset) else STREAM_ROWS)
            report.findings += file_findings(dataset, name, self.args)
            show(report.render)
            reports.append(report)
        return reports

    def _trl_first_findings(self) -> list[Finding]:
        findings, dataset = super()._trl_first_findings(), self.train_dataset
        has_prompts = is_readable(dataset) and getattr(self, "rollout_func", None) is None
        if has_prompts and self.args.check_dataset_labels and "prompt" in column_names(dataset):
            shown = [finding for report in self.show_labels() for finding in report.findings]
            return findings + [finding for finding in shown if finding.code != "file_warning"]  # loading logged that
        is_rereadable = isinstance(dataset, Dataset)  # a stream may keep state
        if has_prompts and is_rereadable and "prompt" in dataset.column_names:
            return findings + _scan(self, dataset, "train", _SAMPLE_ROWS).findings
        return findings

    def _trl_last_rollout(self) -> Rollout | None:
        metrics = {name: values[-1] for name, values in self._metrics["train"].items() if values}
        if not metrics.keys() >= {"reward", "frac_reward_zero_std", "completions/clipped_ratio"}:
            return None
        unfinished = metrics["completions/clipped_ratio"]
        has_signal = metrics["frac_reward_zero_std"] < 1 and any(self._logs["advantages"])
        is_masked = self.args.mask_truncated_completions and unfinished == 1
        return Rollout(metrics["reward"], has_signal and not is_masked, unfinished, metrics.get("kl"))
