"""A callback that watches a run. It reads numbers that are on the host already, and the weights only now and then."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from transformers import Trainer, TrainerCallback

from ...common.escaping import warn
from ...common.findings import Fault, Findings
from .harm import RolloutHistory, falling_answers, worse_than_best
from .setup import LEAST_MOVED, WeightSample


STEPS = 20
_FEWEST_STEPS = 3  # on which a run that ends sooner is judged
_UNFINISHED = 0.9  # of the answers


@dataclass
class Rollout:
    """
    What an online trainer's last generation gave.

    Args:
        reward (`float`):
            The mean reward.
        has_signal (`bool`):
            Whether any completion that is trained on was preferred to another.
        unfinished (`float`):
            The share of the completions that were cut off.
        kl (`float`, *optional*):
            The KL divergence from the reference, for each token, if there is a reference.
    """

    reward: float
    has_signal: bool
    unfinished: float
    kl: float | None = None


class RunWatch(TrainerCallback):
    """`last_rollout` gives the `Rollout` of the step that has just ended, if it had one."""

    def __init__(self, trainer: Trainer, last_rollout: Callable[[], Rollout | None]) -> None:
        self.trainer, self.last_rollout = trainer, last_rollout
        self.findings = Findings()
        self.is_on = False
        self.scale = 1.0  # of fp16's loss

    def _check(self, check: Callable[[], Iterator[Fault]]) -> None:
        try:
            for fault in check() if self.is_on else ():
                self.findings.add(fault)
                self.findings.announce()
        except Exception as error:  # a check must not end the run
            self.is_on = False
            warn(f"The check of the run stopped early: {type(error).__name__}: {error}")

    def _rate(self) -> float:
        return max(float(group["lr"] or 0) for group in self.trainer.optimizer.param_groups)

    def _scale(self) -> float:
        scaler = self.trainer.accelerator.scaler
        return 1.0 if scaler is None else scaler.get_scale()

    def _was_skipped(self) -> bool:
        """
        Whether fp16's scaler skipped the last optimizer step.

        A fused optimizer skips a step within its kernel, so there only the fall of fp16's scale shows it.
        """
        before, self.scale = self.scale, self._scale()
        return self.scale < before or (self.trainer.args.fp16 and self.trainer.accelerator.optimizer_step_was_skipped)

    def _sample(self) -> WeightSample:
        if self.trainer.is_deepspeed_enabled:  # its optimizer has flat copies
            return WeightSample(self.trainer.model.parameters())
        return WeightSample(weight for group in self.trainer.optimizer.param_groups for weight in group["params"])

    def _begin(self) -> Iterator[Fault]:
        self.weights, self.rate, self.scale = self._sample(), self._rate(), self._scale()
        self.steps = 0  # those that should have moved `weights`
        self.is_stale = False
        self.rollout: Rollout | None = None
        self.history = RolloutHistory()
        self.sampled = 0, 0  # tokens and episodes, which grow only with a new rollout
        self.streaks: Counter[str] = Counter()
        yield from ()

    def _not_moving(self) -> Iterator[Fault]:
        moved = self.weights.moved()
        if not moved or self.findings.has("no_signal"):
            return
        state = getattr(self.trainer.optimizer, "state", {})
        has_remainders = any(
            "kahan" in str(key) or "compensation" in str(key) for item in state.values() for key in item
        )
        is_rounded = self.weights.is_half and not (self.trainer.is_deepspeed_enabled or has_remainders)
        share = moved[len(moved) * 3 // 4]  # some layers, such as an unused vision tower's, get no gradient
        if is_rounded and share < LEAST_MOVED:
            remedy = "Load the model with `dtype=torch.float32` (`bf16=True` still computes in bf16), or use a LoRA."
            yield Fault(
                "weights_not_moving",
                f"In {self.steps} steps {share:.1%} of a matrix changed, since half precision rounds an update of this "
                f"size away. {remedy}",
            )
        elif not moved[-1]:
            yield Fault(
                "weights_not_moving",
                f"None changed in {self.steps} steps. Check that the loss depends on the weights that are trainable, and "
                "that the learning rate is not too low.",
            )

    def _streaks(self, length: int) -> Iterator[Fault]:
        args = self.trainer.args
        if self.streaks["skipped"] >= length:
            yield Fault(
                "weights_not_moving",
                f"fp16's scaler has skipped {length} steps in a row, since their gradients overflowed. It does so for a few "
                "at the start. Train for longer, or in bf16.",
            )
        if self.streaks["no signal"] >= length and self.streaks["unfinished"] >= length and _masks_unfinished(args):
            yield Fault(
                "no_signal",
                f"For {length} steps the completions were cut off, and `mask_truncated_completions` left them out. Raise "
                "`max_completion_length`, or first teach the model to stop with SFT.",
            )
        elif self.streaks["no signal"] >= length:
            yield Fault(
                "no_signal",
                f"For {length} steps the completions that are compared all had the same reward. Look at them with "
                "`log_completions`, and make the reward tell them apart, or the task easier.",
            )
        if self.streaks["unfinished"] >= length and self.trainer._name == "PPO":
            yield Fault(
                "answers_unfinished",
                f"For {length} updates nearly all reached `response_length`. Raise it, set `missing_eos_penalty`, or first "
                "teach the model to stop with SFT.",
            )

    def _step(self) -> Iterator[Fault]:
        latest = self.last_rollout()
        tokens = self.trainer.state.num_input_tokens_seen, getattr(self.trainer.state, "episode", 0)
        if latest is not None and tokens != self.sampled:
            self.sampled = tokens
            yield from self.history.add(latest.reward, latest.kl, self.trainer.state.global_step)
        self.rollout = rollout = latest or self.rollout  # a step may train on an earlier one again
        if rollout is not None:
            for name, goes_on in (
                ("no signal", not rollout.has_signal),
                ("unfinished", rollout.unfinished >= _UNFINISHED),
            ):
                self.streaks[name] = self.streaks[name] + 1 if goes_on else 0
            yield from self._streaks(STEPS)
        if self.steps >= STEPS:
            return
        was_skipped = self._was_skipped()
        self.streaks["skipped"] = self.streaks["skipped"] + 1 if was_skipped else 0
        if was_skipped:
            yield from self._streaks(STEPS)
            return
        used, self.rate = self.rate, self._rate()
        if self.rate > used:  # a warm-up
            self.steps, self.is_stale = 0, True
        elif self.is_stale:
            self.weights, self.is_stale = self._sample(), False
        elif used > 0:
            self.steps += 1
        if self.steps == STEPS:
            yield from self._not_moving()

    def _end(self) -> Iterator[Fault]:
        held_out = self.trainer.eval_dataset
        parts = held_out.values() if isinstance(held_out, dict) else [held_out]
        rows = sum(len(part) for part in parts if hasattr(part, "__len__"))
        yield from worse_than_best(self.trainer.state.log_history, self.trainer.args, rows)
        steps = self.trainer.state.global_step
        if _FEWEST_STEPS <= steps < STEPS:
            yield from self._streaks(steps)
        if _FEWEST_STEPS <= self.steps < STEPS:
            yield from self._not_moving()

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.findings = Findings.of(self.trainer.args)
        self.is_on = self.trainer.args.check_dataset_labels is not False and self.trainer.is_world_process_zero()
        self._check(self._begin)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self._check(self._step)

    def on_log(self, *args: object, logs: dict[str, float], **kwargs: object) -> None:
        self._check(
            partial(falling_answers, logs, getattr(self.trainer.args, "beta", 0), self.trainer.state.global_step)
        )

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self._check(self._end)
        self.is_on = False
        for finding in self.findings.items:
            if not finding.accepted:
                warn(f"Training has ended with the finding {finding}")


def _masks_unfinished(args: object) -> bool:
    return getattr(args, "mask_truncated_completions", False)
