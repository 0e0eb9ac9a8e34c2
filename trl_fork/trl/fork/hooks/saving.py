"""What a trainer saves and uploads."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from torch import nn
from transformers import Trainer, TrainingArguments

from ..adapters.saving import export_adapter, warn_of_limits
from ..checkpoints.claim import DEFAULT_FOLDER, Claim, chosen_folder
from ..checkpoints.finite import refuse_broken_weights
from ..checkpoints.run import Run
from ..checkpoints.saving import MODEL_FILES, files_of, uploading_only, whole_model
from ..common.isolation import swapped


def _folders_of(value: Any) -> list[Any]:
    """Those that a model, or a list of them, was loaded from."""
    if isinstance(value, list | tuple):
        return [name for item in value[:100] for name in _folders_of(item)]
    if not isinstance(value, nn.Module):
        return [value] if isinstance(value, str | Path) else []
    bases = [config.base_model_name_or_path for config in getattr(value, "peft_config", {}).values()]
    return [getattr(getattr(value, "config", None), "_name_or_path", None), *bases]


class SavingHooks(Trainer):
    _trl_run: Run | None = None  # during `train()`
    _trl_last_run: Run | None = None
    _trl_is_command = False
    _trl_default_folder = DEFAULT_FOLDER
    _trl_has_config: bool
    _trl_inputs: list[Path]
    _trl_saved: list[str]  # the model's files in the output folder

    def __new__(cls, *args: Any, **kwargs: Any) -> "SavingHooks":
        """Only here can it be seen what the user gave, since a trainer's constructor loads and defaults it."""
        trainer, given = super().__new__(cls), [*args, *kwargs.values()]
        trainer._trl_inputs, trainer._trl_saved = [Path(name) for name in _folders_of(given) if name], []
        trainer._trl_has_config = any(isinstance(item, TrainingArguments) for item in given)
        return trainer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trl_inputs += [Path(name) for name in _folders_of(self.model) if name]
        if not self._trl_has_config and str(self.args.output_dir).endswith(f"-{self._name}"):
            self._trl_default_folder = self.args.output_dir

    def _trl_refuse_to_replace(self) -> None:
        """For a model that is saved with no path, where no run of this trainer has taken the folder."""
        run = self._trl_last_run
        if not self._trl_saved and not (run is not None and run.has_folder):
            self.args.output_dir = chosen_folder(self.args.output_dir, None, self._trl_default_folder)
            Claim(self.args, self._trl_inputs, run and run.start).check()

    def _trl_save_checkpoint(self, write: Callable[[], None]) -> None:
        if self._trl_run is None or self.hp_search_backend is not None:
            write()
        else:
            self._trl_run.save(write)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._trl_save_checkpoint(partial(super()._save_checkpoint, model, trial))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if output_dir is None and self.args.should_save:
            self._trl_refuse_to_replace()
        super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if output_dir is None:  # as PPO calls it
            self._trl_refuse_to_replace()
        folder, run = Path(output_dir or self.args.output_dir), self._trl_run
        is_checkpoint = bool(re.fullmatch(r"checkpoint-\d+", folder.name))
        is_output = folder.resolve() == Path(self.args.output_dir).resolve()
        clears = is_output and getattr(self.args, "overwrite_output_dir", False)
        is_staged = self.args.should_save and not (run is not None and run.is_writing)
        if is_staged:
            refuse_broken_weights(self, alone=True)
        staging = whole_model(folder, clears, self._trl_saved if is_output else [])
        limit = self.args.save_total_limit if run is None else run.limit
        with staging if is_staged else nullcontext(folder) as place, swapped(self.args, save_total_limit=limit):
            super()._save(str(place), state_dict)
            if self.args.should_save:
                export_adapter(self.model, place, is_checkpoint)
        if self.args.should_save and is_peft_model(self.model) and not is_checkpoint:
            warn_of_limits(self.model, folder)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.should_save:
            self._trl_refuse_to_replace()
        with uploading_only(self.args.output_dir, self._trl_saved):
            return super().push_to_hub(*args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._trl_run is not None and self._trl_run.is_writing:  # it is pushed once it is whole
            return
        names = [path.name for path in files_of(Path(checkpoint_folder), MODEL_FILES)]
        with uploading_only(self.args.output_dir, names):
            super()._push_from_checkpoint(checkpoint_folder)
