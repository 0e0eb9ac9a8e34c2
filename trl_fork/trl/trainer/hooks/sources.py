"""Give a mixture's held-out rows one value of each main metric, beside that of each source."""

from statistics import fmean
from typing import Any

from transformers import Trainer

from ...rows.reading.storage import Datasets


_MEANS = ("loss", "reward", "accuracy", "margin", "rewards/accuracies", "rewards/margins", "exact_match")


class SourceHooks(Trainer):
    def evaluate(
        self,
        eval_dataset: Datasets | str = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **kwargs: Any,
    ) -> dict[str, float]:
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **kwargs)
        names = self.eval_dataset if eval_dataset is None and isinstance(self.eval_dataset, dict) else ()
        sources = {f"{metric_key_prefix}_{name}": name.rows for name in names if hasattr(name, "rows")}
        means = {}
        for metric in _MEANS if sources else ():
            values = [metrics.get(f"{prefix}_{metric}") for prefix in sources]
            if None not in values:
                means[f"{metric_key_prefix}_{metric}"] = fmean(values, list(sources.values()))
        if means:
            self.log(dict(means))
        return metrics | means
