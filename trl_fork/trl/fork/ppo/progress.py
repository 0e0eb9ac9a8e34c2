"""Where a run is: which prompts come next, and when to log, evaluate, save and stop."""

import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from transformers import TrainingArguments
from transformers.trainer_utils import TrainOutput, speed_metrics


if TYPE_CHECKING:
    from trl.experimental.ppo.ppo_trainer import PPOTrainer


class PromptSampler(torch.utils.data.Sampler[list[int]]):
    """
    Gives this process's rows for each remaining update, from one shuffled epoch after another.

    A batch may span two epochs, so no row is left out. The order follows from the seed alone, so the number of
    episodes is all that it takes to resume.
    """

    def __init__(self, size: int, args: TrainingArguments) -> None:
        if size < args.batch_size:
            raise ValueError(
                f"The train dataset has {size} rows, fewer than one batch of {args.batch_size}. Add rows, or lower "
                "`per_device_train_batch_size` or `gradient_accumulation_steps`."
            )
        self.size, self.args = size, args
        self.episode, self.step = 0, 0

    def __len__(self) -> int:
        return max(self.args.num_total_batches - self.step, 0)

    def _endless(self) -> Iterator[int]:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        epoch, start = divmod(self.episode, self.size)
        while True:
            order = torch.randperm(self.size, generator=torch.Generator().manual_seed(seed + epoch))
            yield from order[start:].tolist()
            epoch, start = epoch + 1, 0

    def __iter__(self) -> Iterator[list[int]]:
        rows = self._endless()
        for _ in range(len(self)):
            yield [next(rows) for _ in range(self.args.batch_size)][self.args.process_index :: self.args.world_size]


class Progress:
    """Tells the callbacks of one run what happens, and does what they ask."""

    def __init__(self, trainer: "PPOTrainer") -> None:
        self.trainer, self.args, self.state = trainer, trainer.args, trainer.state
        self.start_time, self.first_episode = time.time(), self.state.episode
        self.pending: list[dict[str, float]] = []
        self.first_step, trainer._total_loss_scalar = self.state.global_step, 0.0
        self.in_epoch = False

        self.state.max_steps = self.args.num_total_batches
        self.state.num_train_epochs = math.ceil(
            self.state.max_steps * self.args.batch_size / trainer.train_dataset_len
        )
        self.state.compute_steps(self.args, self.state.max_steps)
        handler = trainer.callback_handler
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
        handler.model, handler.train_dataloader = trainer.policy_model, trainer.dataloader
        self._notify("on_train_begin")
        if self.args.eval_on_start:
            trainer.evaluate()

    def _notify(self, event: str) -> None:
        self.trainer.control = getattr(self.trainer.callback_handler, event)(
            self.args, self.state, self.trainer.control
        )

    @property
    def should_stop(self) -> bool:
        return self.trainer.control.should_training_stop

    def begin_update(self) -> None:
        if not self.in_epoch:
            self.in_epoch = True
            self._notify("on_epoch_begin")
        self._notify("on_step_begin")

    def begin_optimizing(self) -> None:
        self._notify("on_pre_optimizer_step")

    def end_update(self, metrics: dict[str, float]) -> None:
        trainer, state, size = self.trainer, self.state, self.trainer.train_dataset_len
        trainer._total_loss_scalar += metrics["loss"]
        self.pending.append(metrics | {"lr": trainer.optimizer.param_groups[0]["lr"]})
        if not isinstance(trainer.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):  # evaluation steps it
            trainer.lr_scheduler.step()
        state.global_step += 1
        state.episode += self.args.batch_size
        state.epoch = state.episode / size
        self._notify("on_step_end")
        # A callback may ask on one process alone, and the others would wait for it for ever
        stops = trainer.accelerator.reduce(torch.tensor(float(self.should_stop), device=self.args.device))
        trainer.control.should_training_stop = bool(stops)
        if state.episode % size < self.args.batch_size or self.should_stop:
            self.in_epoch = False
            self._notify("on_epoch_end")
        self._act()

    def _log(self) -> None:
        keys = dict.fromkeys(key for metrics in self.pending for key in metrics)
        logs = {key: fmean(metrics[key] for metrics in self.pending if key in metrics) for key in keys}
        speed = int((self.state.episode - self.first_episode) / (time.time() - self.start_time))
        self.trainer.log({"eps": speed, **logs, "lr": self.pending[-1]["lr"], "episode": self.state.episode})
        self.pending = []

    def _act(self) -> None:
        trainer = self.trainer
        if trainer.control.should_log and self.pending:
            self._log()
        if trainer.control.should_evaluate:
            is_best = trainer._determine_best_metric(trainer._evaluate(None, None), None)
            if self.args.save_strategy == "best":
                trainer.control.should_save = is_best
        if trainer.control.should_save:
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)
            self._notify("on_save")

    def finish(self, summed_from: int) -> TrainOutput:
        """`summed_from` is the step from which the loss has been summed, which may be before resuming."""
        if self.pending and self.args.logging_strategy != "no":
            self._log()
        self._notify("on_train_end")
        self._act()
        loss = self.trainer._total_loss_scalar / max(self.state.global_step - summed_from, 1)
        steps = self.state.global_step - self.first_step
        metrics = speed_metrics("train", self.start_time, self.state.episode - self.first_episode, steps)
        return TrainOutput(self.state.global_step, loss, metrics | {"train_loss": loss})
