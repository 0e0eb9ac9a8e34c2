"""Give a mixture's held-out rows one loss, beside that of each source."""

from typing import Any

from transformers import Trainer


class SourceHooks(Trainer):
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> dict[str, float]:
        metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **kwargs)
        names = self.eval_dataset if eval_dataset is None and isinstance(self.eval_dataset, dict) else ()
        rows = {f"{metric_key_prefix}_{name}_loss": name.rows for name in names if hasattr(name, "rows")}
        if rows and rows.keys() <= metrics.keys():
            loss = sum(metrics[key] * count for key, count in rows.items()) / sum(rows.values())
            metrics[f"{metric_key_prefix}_loss"] = loss
            self.log({f"{metric_key_prefix}_loss": loss})
        return metrics
