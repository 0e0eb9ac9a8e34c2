"""What the mixins of the offline and the online trainers have in common."""

import weakref
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer

from ..common.isolation import swapped
from ..compute.passes.running import Passes
from ..compute.passes.step import Step
from ..compute.sharing.host import moved
from ..compute.sharing.planning import PIXELS
from ..compute.sharing.support import set_prefix_sharing, sharing_of
from ..data.dataset import Datasets
from ..data.media.options import vision_tower
from .base import means_of_sets
from .memory import choose_budget, passes_for, touch_all_weights, training_in_passes, try_longest_row, with_fast_layers
from .passes import TrainerObjective, is_fixed_reference, loss_obstacle, prepared_batch, probe_forward, scores_in_parts


def _plans_on_host(trainer: Trainer) -> bool:
    return sharing_of(trainer.model) is not None or bool(getattr(trainer.args, "max_tokens_per_pass", None))


class StepHooks(Trainer):
    _trl_passes: Passes | None = None
    _trl_step: Step | None = None
    _trl_flops: int | None = None  # for each token. `Trainer` counts the weights anew for each micro-batch.
    _trl_has_tried = False  # the longest row
    _trl_loss_only = False  # while a loss is computed again, or before all its rows are known

    def _trl_set_up_steps(self) -> None:
        """Call it once the trainer has its models and knows its loss."""
        models = [self.model, getattr(self, "ref_model", None)]
        touch_all_weights(self, *models)
        set_prefix_sharing(self, models, self.args.prefix_sharing, getattr(self, "_is_vision_dataset", False))
        self._trl_passes = passes_for(self, self.model, loss_obstacle(self))
        self._trl_passes.inference.is_fixed = partial(is_fixed_reference, cast(StepHooks, weakref.proxy(self)))
        if models[1] is not None and (tower := vision_tower(models[1])):
            tower.requires_grad_(False)  # by which it is known to be frozen

    def get_train_dataloader(self) -> DataLoader:
        loader = super().get_train_dataloader()
        if isinstance(loader, DataLoaderShard) and _plans_on_host(self):
            loader.device = None
        return loader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        self._trl_step = None
        if _plans_on_host(self):
            # Under a budget, pixels go to the device with their pass
            staying = PIXELS if getattr(self.args, "max_tokens_per_pass", None) else ()
            epoch_iterator = (moved(batch, device, staying) for batch in epoch_iterator)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        passes, self._trl_flops = self._trl_passes, None
        if passes is None:
            return super().train(*args, **kwargs)
        # `Trainer` would start over with a smaller batch, on weights that have been trained
        can_repeat = passes.can_split and passes.processes.can_repeat_step
        with swapped(self.args, auto_find_batch_size=self.args.auto_find_batch_size and not can_repeat):
            return super().train(*args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with nullcontext() if self._trl_passes is None else training_in_passes(self, probe_forward):
                return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._trl_step = None

    def floating_point_ops(self, inputs: Any) -> int:
        name = getattr(self.model, "main_input_name", "input_ids")
        if name not in inputs:
            return 0
        if self._trl_flops is None:
            self._trl_flops = super().floating_point_ops({name: torch.empty(1)})
        return self._trl_flops * inputs[name].numel()

    @scores_in_parts
    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(*args, **kwargs)

    @scores_in_parts
    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        passes = self._trl_passes
        if passes is None or not self.is_in_train:
            return super().training_step(model, inputs, num_items_in_batch)
        if not passes.can_split or not (self.args.max_tokens_per_pass or passes.processes.can_repeat_step):
            if not self._trl_has_tried:
                with swapped(self.accelerator.gradient_state, sync_gradients=False):
                    try_longest_row(self, probe_forward)
            self._trl_has_tried = True
            return super().training_step(model, inputs, num_items_in_batch)
        is_last = self.accelerator.sync_gradients
        passes.switches(model).train()
        if self._trl_step is None:
            choose_budget(self, probe_forward)
            objective = TrainerObjective(self, super().training_step, num_items_in_batch, passes.switches(model))
            self._trl_step = Step(passes, model, objective)
        step, self.accelerator.sync_gradients = self._trl_step, is_last
        self._trl_step = None if is_last else step
        return step.add(prepared_batch(self, inputs, passes.budget.training is not None), is_last)

    def evaluate(
        self,
        eval_dataset: Datasets | str = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **kwargs: Any,
    ) -> dict[str, float]:
        with nullcontext() if self._trl_passes is None else with_fast_layers(self):
            metrics = super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **kwargs)
        means = means_of_sets(self, self.eval_dataset, metrics, metric_key_prefix) if eval_dataset is None else {}
        if means:
            self.log(dict(means))
        return metrics | means
