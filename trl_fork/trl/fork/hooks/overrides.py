"""Notice when transformers has renamed a private method that a trainer overrides, which is then never called."""

import inspect
from functools import cache

import transformers


def idle_overrides(trainer_class: type) -> list[str]:
    """Return trl's private methods that call `super()` for a method of their name, which no base class has."""
    classes, idle = trainer_class.__mro__, []
    for place, owner in enumerate(classes):
        for name, method in vars(owner).items() if owner.__module__.startswith("trl.") else ():
            if not (name.startswith("_") and inspect.isfunction(method)):
                continue
            calls_base = {"super", name} <= set(inspect.unwrap(method).__code__.co_names)
            if calls_base and not any(name in vars(base) for base in classes[place + 1 :]):
                idle.append(name)
    return idle


@cache
def refuse_idle_overrides(trainer_class: type) -> None:
    if names := idle_overrides(trainer_class):
        raise RuntimeError(
            f"transformers {transformers.__version__} has no {', '.join(f'`Trainer.{name}`' for name in names)}, so what "
            "this fork adds there would not run. Install a version that docs/install.md lists."
        )
