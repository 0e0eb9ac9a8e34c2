"""One call of `train()`: where it starts, each checkpoint that it writes, and what it saves if it fails."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate.logging import get_logger
from accelerate.utils import broadcast_object_list
from transformers import Trainer, TrainerCallback

from .folder import RUN_FILE, OutputFolder, find_checkpoint, read_json, write_json
from .launch import LAUNCH_FILE, how_to_resume, is_restart
from .record import RunRecord, change_rate
from .step_end import StepEnd, counters_of, restore_counters


logger = get_logger(__name__)

_FULL = 64 * 2**20  # bytes that are free on a disk that counts as full
_CLOCK_SLACK = 0.05  # seconds by which a file's time may lag


class Run(TrainerCallback):
    """`asked` is the `resume_from_checkpoint` that was given."""

    def __init__(self, trainer: Trainer, record: RunRecord, asked: str | Path | bool | None = None) -> None:
        self.trainer, self.args, self.record = trainer, trainer.args, record
        self.folder, self.name = OutputFolder(Path(self.args.output_dir)), uuid.uuid4().hex
        self.start = self._find_start(asked)
        self.earlier = {} if self.start is None else read_json(self.start / RUN_FILE)
        self.first_step = 0  # from which the loss is summed
        self.saved_step = 0
        self.step_end: StepEnd | None = None  # unless the weights are being changed or saved
        self.step_end_time = time.time()
        self.is_in_step = False

    def _find_start(self, asked: str | Path | bool | None) -> Path | None:
        if is_restart():
            is_own = self.folder.last_run().get("launch") == os.environ[LAUNCH_FILE]
            if own := broadcast_object_list([self.folder.latest() if is_own else None])[0]:
                return own
        return Path(find_checkpoint(asked, self.args.output_dir)) if asked else None

    def compare_with_start(self) -> None:
        if self.start is None or not self.earlier:
            return
        then = RunRecord(self.earlier["settings"], self.earlier["data"], self.earlier["reference"])
        self.record.refuse_other_reference(then, self.start)
        for warning in self.record.differences(then, self.start):
            logger.warning(warning)

    def _claim_folder(self) -> None:
        if self.args.should_save:
            self.folder.claim(self.name, self.start, os.environ.get(LAUNCH_FILE))

    def _states(self) -> dict[str, Any]:
        """The dataclasses that features of the trainer want in each checkpoint, by name."""
        return vars(self.trainer).get("_trl_checkpointed", {})

    def _go_on(self) -> None:
        trainer, rate = self.trainer, self.args.learning_rate
        self.first_step = self.earlier.get("first_step", trainer.state.global_step)
        restore_counters(trainer, self.earlier.get("counters", {}))
        for key, item in self._states().items():
            vars(item).update(self.earlier.get("states", {}).get(key, {}))
        old_rate = self.earlier.get("settings", {}).get("learning_rate")
        if not change_rate(trainer.optimizer, trainer.lr_scheduler, old_rate, rate):
            logger.warning(
                f"`learning_rate` is {rate}, but the optimizer keeps the rate of {self.start}. To train at that rate, "
                "start a new run with the checkpoint as its model."
            )

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.saved_step = self.trainer.state.global_step
        if self.start is not None:
            self._go_on()
        if self.start is not None or self.folder.checkpoints():
            self.folder.root.mkdir(parents=True, exist_ok=True)
            self._claim_folder()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.is_in_step = True
        if self.trainer.is_deepspeed_enabled or any(word in self.args.optim for word in ("layerwise", "lomo")):
            self.step_end = None  # these change the weights during the backward pass

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.step_end = None

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.is_in_step, self.step_end, self.step_end_time = False, StepEnd.of(self.trainer), time.time()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "train_loss" in logs:  # the run has ended, and its best model may now be loaded
            self.step_end = None
        elif self.step_end is not None and not self.is_in_step:
            self.step_end = StepEnd.of(self.trainer)

    def _failure_to_write(self, name: str, error: Exception) -> Exception:
        """torch reports a full disk as "unexpected pos", and safetensors in an error of its own."""
        free = shutil.disk_usage(self.folder.root).free
        says_full = any(sign in str(error) for sign in ("unexpected pos", "No space left", "quota", "too large"))
        if free > _FULL and not says_full:
            return error
        return OSError(
            f"{self.folder.root / name} could not be written, since the disk is full or a quota is used up "
            f"({free / 2**20:,.0f} MiB were free). Make room, or set `save_total_limit`."
        )

    def _publish(self, name: str, counters: dict[str, float]) -> None:
        folder, state, since = self.folder, self.trainer.state, self.step_end_time - _CLOCK_SLACK
        if self.args.should_save:
            record = {"version": 2, "run": self.name, **asdict(self.record)}
            record |= {"first_step": self.first_step, "counters": counters}
            record["states"] = {key: asdict(item) for key, item in self._states().items()}
            write_json(folder.stage / name / RUN_FILE, record)
            state.save_to_json(str(folder.stage / name / "trainer_state.json"))
            self._claim_folder()
        if self.args.process_index == 0:
            folder.publish(name, since)
        self.trainer.accelerator.wait_for_everyone()
        if self.args.local_process_index == 0 and (folder.stage / name).exists():  # on a machine with its own disk
            folder.publish(name, since)
        self.trainer.accelerator.wait_for_everyone()
        if self.args.should_save:
            keep = [folder.root / name, *map(Path, filter(None, [state.best_model_checkpoint]))]
            folder.rotate(self.args.save_total_limit, keep)

    @contextmanager
    def writing_checkpoint(self) -> Iterator[Path]:
        """Yield the folder for this step's checkpoint, which gets its own name once every process has written."""
        trainer, state = self.trainer, self.trainer.state
        name, step_end, self.step_end = f"checkpoint-{state.global_step}", self.step_end, None
        if self.args.local_process_index == 0:
            self.folder.clear_stage()
        trainer.accelerator.wait_for_everyone()
        try:
            (self.folder.stage / name).mkdir(parents=True, exist_ok=True)
            yield self.folder.stage / name
            trainer.accelerator.wait_for_everyone()
            best = self.folder.root / f"checkpoint-{state.best_global_step}"
            if best.name == name or read_json(best / "trainer_state.json").get("best_metric", {}) == state.best_metric:
                state.best_model_checkpoint = str(best)
            self._publish(name, counters_of(trainer))
        except Exception as error:
            failure = self._failure_to_write(name, error)
            self.folder.clear_stage()
            if failure is error:
                raise
            raise failure from error
        self.step_end, self.saved_step = step_end, state.global_step
        if self.args.push_to_hub:
            trainer._push_from_checkpoint(str(self.folder.root / name))

    def _save_last_step(self, error: Exception) -> None:
        """
        Write a checkpoint of the last finished step, if that is safe.

        With several processes, the others may be waiting in a collective call, so that none can save.
        """
        can_save = self.args.world_size == 1 or getattr(error, "is_in_every_process", False)
        trainer = self.trainer
        is_wanted = self.args.save_strategy != "no" and trainer.state.global_step > self.saved_step
        if not is_wanted or self.step_end is None or not can_save or trainer.hp_search_backend is not None:
            return
        self.step_end.restore(trainer)
        trainer.model.zero_grad()
        only_model, self.args.save_only_model = self.args.save_only_model, False
        try:
            trainer._save_checkpoint(trainer.model_wrapped, None)
        finally:
            self.args.save_only_model = only_model

    def after_failure(self, error: Exception) -> None:
        """Save the last finished step if that is safe, and add to `error` how to resume."""
        try:
            self._save_last_step(error)
        except Exception as second:
            error.add_note(f"The last finished step could not be saved: {type(second).__name__}: {second}")
        latest = self.folder.latest() if self.folder.last_run().get("run") == self.name else self.start
        if latest is not None:
            error.add_note(f"The last whole checkpoint is {latest}. {how_to_resume(latest)}")

    def is_evaluation_due(self) -> bool:
        """Whether the run that wrote the start had yet to evaluate at that step."""
        state, strategy = self.trainer.state, self.args.eval_strategy
        is_last = state.global_step >= state.max_steps
        is_due = strategy == "epoch" and (is_last or (state.epoch or 0) % 1 == 0)
        is_due = is_due or (strategy == "steps" and (is_last or state.global_step % state.eval_steps == 0))
        logged = (key for entry in state.log_history if entry["step"] == state.global_step for key in entry)
        progress = state.global_step if strategy == "steps" else state.epoch or 0
        is_late_enough = progress >= (self.args.eval_delay or 0)
        return is_due and is_late_enough and not any(key.startswith("eval_") for key in logged)

    def evaluate_if_due(self) -> None:
        trainer = self.trainer
        if self.start is not None and trainer.state.global_step == self.saved_step and self.is_evaluation_due():
            if trainer._determine_best_metric(trainer._evaluate(None, None), None):
                trainer.state.best_model_checkpoint = str(self.start)
