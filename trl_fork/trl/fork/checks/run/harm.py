"""Say when a run has made the model worse, from the numbers that its trainer logs anyway."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median

from transformers import TrainingArguments

from ...common.findings import Fault


WINDOW = 5  # rollouts
_FALL, _FALL_NATS = 0.25, 5.0  # of the reference's log-probability of the preferred answers, and at least
_WORSE = 0.1  # of a held-out metric's best value
_COLLAPSE, _COLLAPSE_NOISES = 0.25, 3.5  # of the best mean reward, and in standard deviations of a rollout's mean
_RUNAWAY_KL = 1.0  # nats a token
_JUDGED = ("eval_exact_match", "eval_reward", "eval_objective/scores", "eval_accuracy", "eval_rewards/accuracies")


def falling_answers(logs: Mapping[str, float], beta: float, step: int) -> Iterator[Fault]:
    """DPO's and KTO's reward is `beta` times how far a log-probability has moved from the reference's."""
    for prefix in ("", "eval_"):
        now, reward = logs.get(f"{prefix}logps/chosen"), logs.get(f"{prefix}rewards/chosen")
        if now is None or reward is None or not beta:
            continue
        reference = now - reward / beta
        if reference - now > max(_FALL * -reference, _FALL_NATS):
            yield Fault(
                "chosen_falling",
                f"By step {step} their log-probability is {now:.1f}, where the reference gives {reference:.1f}. Lower the "
                'learning rate, raise `beta`, or in DPO add their likelihood to the loss: `loss_type=["sigmoid", "sft"]`.',
            )


def worse_than_best(
    history: Sequence[Mapping[str, float]], args: TrainingArguments, rows: int | None
) -> Iterator[Fault]:
    """Judge the metric that picks the best model, or else the one nearest to the task. `rows` were evaluated."""
    chosen = args.metric_for_best_model and "eval_" + args.metric_for_best_model.removeprefix("eval_")
    generated = [f"eval_{name.rpartition('.')[2]}" for name in getattr(args, "generation_metrics", None) or ()]
    names = [chosen] if chosen else [*generated, *_JUDGED, "eval_loss"]
    name = next((name for name in names if any(name in entry for entry in history)), None)
    entries = [entry for entry in history if name and entry.get(name) is not None]
    if name is None or not entries or args.load_best_model_at_end:
        return
    is_loss = not args.greater_is_better if chosen else name.endswith("loss")
    best, last = (min if is_loss else max)(entries, key=lambda entry: entry[name]), entries[-1]
    # Twice the standard error of a difference of two shares at most, or of two mean rewards
    spread = 0.0 if is_loss else best.get("eval_reward_std") or 0.5
    noise = 2 * spread * math.sqrt(2 / rows) if rows else 0.0
    if abs(last[name] - best[name]) <= max(_WORSE * abs(best[name]), noise, 0.01):
        return
    folder = Path(args.output_dir, f"checkpoint-{best['step']}")
    remedy = f"Use {folder}." if folder.is_dir() else "That model was not saved: train for fewer steps."
    yield Fault(
        "worse_than_best",
        f"`{name}` ends at {last[name]:.4g}, but was {best[name]:.4g} at step {best['step']}. {remedy} "
        "`load_best_model_at_end` keeps the best.",
    )


class RolloutHistory:
    """The latest rollouts of an online run, and the stretch in which its reward was highest."""

    def __init__(self) -> None:
        self.rewards: deque[float] = deque(maxlen=WINDOW)
        self.kls: deque[float] = deque(maxlen=WINDOW)
        self.best: list[float] = []
        self.best_step = 0
        self.changes, self.squared_changes = 0, 0.0  # from one rollout's reward to the next

    def add(self, reward: float, kl: float | None, step: int) -> Iterator[Fault]:
        if math.isfinite(reward) and self.rewards:
            self.changes += 1
            self.squared_changes += (reward - self.rewards[-1]) ** 2
        self.rewards.extend([reward] if math.isfinite(reward) else [])
        self.kls.extend([] if kl is None else [kl])
        if len(self.kls) == WINDOW and median(self.kls) > _RUNAWAY_KL:
            cause = f"By step {step} it is {median(self.kls):.3g} nats a token."
            yield Fault("kl_runaway", f"{cause} Lower the learning rate, or raise the KL weight.")
        if len(self.rewards) < WINDOW:
            return
        if not self.best or fmean(self.rewards) > fmean(self.best):
            self.best, self.best_step = list(self.rewards), step
        best, now = fmean(self.best), fmean(self.rewards)
        noise = math.sqrt(self.squared_changes / self.changes / 2)  # which a slow trend hardly adds to
        if best - now > max(_COLLAPSE * abs(best), _COLLAPSE_NOISES * noise):
            yield Fault(
                "reward_collapsed",
                f"Its mean over {WINDOW} rollouts was {best:.3g} at step {self.best_step}, and is {now:.3g} at step {step}. "
                "Go back to a checkpoint from before that, with a lower learning rate or a higher KL weight.",
            )
