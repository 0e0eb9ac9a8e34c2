"""One call of `train()`: where it starts, each checkpoint that it writes, and what it saves if it fails."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from accelerate.logging import get_logger
from transformers import Trainer, TrainerCallback

from ..common.isolation import RandomState, on_first_process, swapped
from .claim import Claim
from .finite import refuse_broken_weights
from .folder import INCOMPLETE, RUN_FILE, delete, is_whole, read_json, run_of, write_json
from .launch import how_to_resume, launch_name
from .optimizer import change_rate
from .record import RunRecord
from .saving import naming_a_full_disk


# The sums behind the logged loss and token count, and the place in an online trainer's completions
_COUNTERS = ("_total_loss_scalar", "_tr_loss", "_globalstep_last_logged", "_total_train_tokens")
_PLACE = ("_step", "_buffered_inputs")
logger = get_logger(__name__)


def counters_of(trainer: Trainer) -> dict[str, float]:
    """Return the counters as numbers. Every process must call this."""
    values = {name: getattr(trainer, name) for name in _COUNTERS if hasattr(trainer, name)}
    if "_tr_loss" in values:
        values["_tr_loss"] = trainer.accelerator.reduce(values["_tr_loss"], "mean").item()
    else:  # the loss since the last log is out of reach
        values.pop("_globalstep_last_logged", None)
    return {name.removeprefix("_"): value for name, value in values.items()}


def restore_counters(trainer: Trainer, counters: dict[str, float]) -> None:
    for name in (name for name in _COUNTERS if name.removeprefix("_") in counters and hasattr(trainer, name)):
        value, now = counters[name.removeprefix("_")], getattr(trainer, name)
        setattr(trainer, name, torch.full_like(now, value) if isinstance(now, torch.Tensor) else value)


@dataclass
class StepEnd:
    attributes: dict[str, Any]
    tokens_seen: int
    random_state: RandomState

    @classmethod
    def of(cls, trainer: Trainer) -> "StepEnd":
        """Taking it does not wait for the device."""
        values = {name: getattr(trainer, name) for name in (*_COUNTERS, *_PLACE) if hasattr(trainer, name)}
        values = {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in values.items()}
        return cls(values, trainer.state.num_input_tokens_seen, RandomState(trainer.args.device))

    def restore(self, trainer: Trainer) -> None:
        vars(trainer).update(self.attributes)
        trainer.state.num_input_tokens_seen = self.tokens_seen
        self.random_state.restore()


class Run(TrainerCallback):
    """It holds the folder of its `claim` from `take_folder` on, which a run that saves nothing never calls."""

    def __init__(self, trainer: Trainer, record: RunRecord, claim: Claim) -> None:
        self.trainer, self.args, self.record = trainer, trainer.args, record
        self.claim, self.folder, self.start = claim, claim.folder, claim.start
        self.name = f"{(claim.run or uuid.uuid4().hex).partition('+')[0]}+{uuid.uuid4().hex[:8]}"
        self.earlier = {} if self.start is None else read_json(self.start / RUN_FILE)
        self.limit = self.args.save_total_limit
        self.has_folder = self.is_writing = self.is_in_step = False
        self.first_step = 0  # from which the loss is summed
        self.saved_step = 0
        self.step_end: StepEnd | None = None  # unless the weights are being changed or saved

    def take_folder(self) -> None:
        if not self.has_folder:
            on_first_process(self.claim.lock)
            on_first_process(self.claim.check)
        self.has_folder = True

    def settle_in(self) -> None:
        """Make the folder this run's, and delete what it replaces."""
        self.take_folder()
        on_first_process(lambda: self.claim.clear(self.trainer.state.max_steps))
        if self.args.should_save:
            self.folder.note_run(self.name, self.start, launch_name())

    def compare_with_start(self) -> None:
        if self.start is None:
            return
        known = {item.name: self.earlier[item.name] for item in fields(RunRecord) if item.name in self.earlier}
        known.setdefault("settings", read_json(self.start / "ppo_settings.json"))
        then = RunRecord(**known)
        self.record.compare(then, self.start, getattr(self.args, "resume_anyway", True))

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
        if self.has_folder:
            self.settle_in()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.is_in_step = True
        if self.trainer.is_deepspeed_enabled or any(word in self.args.optim for word in ("layerwise", "lomo")):
            self.step_end = None  # these change the weights during the backward pass

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.step_end = None

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.is_in_step, self.step_end = False, StepEnd.of(self.trainer)

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "train_loss" in logs:  # the run has ended, and its best model may now be loaded
            self.step_end = None
        elif self.step_end is not None and not self.is_in_step:
            self.step_end = StepEnd.of(self.trainer)

    def rotate(self, limit: int | None, keep: list[str | Path | None]) -> None:
        """Delete the oldest of this run's checkpoints, down to `limit`."""
        own = [path for path in self.folder.checkpoints() if run_of(path) == self.name or self.claim.is_own(path)]
        own.sort(key=lambda path: run_of(path) == self.name)
        kept = {Path(path).resolve() for path in keep if path}
        spare = [path for path in own if path.resolve() not in kept and not self.claim.is_input(path)]
        for path in spare[: max(len(own) - limit, 0)] if limit and limit > 0 and self.args.should_save else ():
            delete(path)

    def _finish(self, folder: Path) -> None:
        state, counters = self.trainer.state, counters_of(self.trainer)
        best = self.folder.root / f"checkpoint-{state.best_global_step}"
        if best == folder or read_json(best / "trainer_state.json").get("best_metric", {}) == state.best_metric:
            state.best_model_checkpoint = str(best)
        if self.args.should_save:
            record = {"version": 3, "run": self.name, **asdict(self.record)}
            record |= {"first_step": self.first_step, "counters": counters}
            record["states"] = {key: asdict(item) for key, item in self._states().items()}
            write_json(folder / RUN_FILE, record)
            (folder / "trainer_state.json").unlink(missing_ok=True)
            state.save_to_json(str(folder / "trainer_state.json"))

    @contextmanager
    def _marked_incomplete(self, folder: Path) -> Iterator[None]:
        """Each node may have a disk of its own, so each marks the folder."""
        is_first, wait = self.args.local_process_index == 0, self.trainer.accelerator.wait_for_everyone
        try:
            with naming_a_full_disk(folder):
                if is_first:
                    folder.mkdir(exist_ok=True)
                    (folder / INCOMPLETE).touch()
                wait()
                yield
        except Exception:
            delete(folder)
            raise
        wait()
        if is_first:
            (folder / INCOMPLETE).unlink(missing_ok=True)
        wait()

    def save(self, write: Callable[[], None]) -> None:
        """Have `write` put this step's checkpoint in its place, and then mark it whole."""
        trainer, state = self.trainer, self.trainer.state
        folder = self.folder.root / f"checkpoint-{state.global_step}"
        step_end, self.step_end = self.step_end, None
        refuse_broken_weights(trainer)
        if not self.has_folder:
            self.settle_in()
        has_all = self.args.save_only_model or (folder / "scheduler.pt").exists()
        if on_first_process(lambda: state.global_step == self.saved_step and is_whole(folder) and has_all):
            self._finish(folder)  # it may be the only one, so it is not written anew
        else:
            # `Trainer` would delete the oldest checkpoints, whoever wrote them, and before this one is whole
            with (
                self._marked_incomplete(folder),
                swapped(self.args, save_total_limit=None),
                swapped(self, is_writing=True),
            ):
                write()
                self._finish(folder)
        self.step_end, self.saved_step = step_end, state.global_step
        self.rotate(self.limit, [folder, state.best_model_checkpoint])
        if self.args.push_to_hub:
            trainer._push_from_checkpoint(str(folder))

    def _save_last_step(self, error: Exception) -> None:
        """
        Write a checkpoint of the last finished step, if that is safe.

        With several processes, the others may be waiting in a collective call, so that none can save.
        """
        can_save = self.args.world_size == 1 or getattr(error, "is_in_every_process", False)
        trainer = self.trainer
        is_wanted = self.has_folder and trainer.state.global_step > self.saved_step
        if not is_wanted or self.step_end is None or not can_save or trainer.hp_search_backend is not None:
            return
        self.step_end.restore(trainer)
        trainer.model.zero_grad()
        with swapped(self.args, save_only_model=False):
            trainer._save_checkpoint(trainer.model_wrapped, None)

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
