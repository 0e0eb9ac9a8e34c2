"""What a trainer holds at the end of a step, beside its weights, so that a failure in the next step can be undone."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import Trainer


# The sums behind the logged loss and token count, and the place in an online trainer's completions
_COUNTERS = ("_total_loss_scalar", "_tr_loss", "_globalstep_last_logged", "_total_train_tokens")
_PLACE = ("_step", "_buffered_inputs")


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
    random_states: tuple[Any, ...]

    @classmethod
    def of(cls, trainer: Trainer) -> "StepEnd":
        """Taking it does not wait for the device."""
        values = {name: getattr(trainer, name) for name in (*_COUNTERS, *_PLACE) if hasattr(trainer, name)}
        values = {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in values.items()}
        device = trainer.args.device
        get_state = getattr(getattr(torch, device.type, None), "get_rng_state", None)
        states = random.getstate(), np.random.get_state(), torch.get_rng_state(), get_state and get_state(device)
        return cls(values, trainer.state.num_input_tokens_seen, states)

    def restore(self, trainer: Trainer) -> None:
        vars(trainer).update(self.attributes)
        trainer.state.num_input_tokens_seen = self.tokens_seen
        of_python, of_numpy, of_cpu, of_device = self.random_states
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_cpu)
        if of_device is not None:
            getattr(torch, trainer.args.device.type).set_rng_state(of_device, trainer.args.device)
