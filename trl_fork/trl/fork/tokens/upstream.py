"""Have a trainer's own `_prepare_dataset` do one half of its work."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from trl.trainer.utils import global_then_local_main_first

from ..data.layouts.storage import Data
from .truncation import Truncation


@dataclass(frozen=True)
class UpstreamPreparation:
    """A call of `_prepare_dataset`: trl's `method`, and the `arguments` that it was to get."""

    method: Callable[..., Data]
    arguments: dict[str, Any]

    @property
    def is_formatted(self) -> bool:
        return self.arguments.get("formatting_func") is not None

    @property
    def is_packed(self) -> bool:
        return self.arguments.get("packing", False)

    def _call(self, dataset: Data, settings: dict[str, object], **changes: object) -> Data:
        """`settings` replace fields of the config. `changes` replace arguments, if this trainer has them."""
        args = copy.copy(self.arguments["args"])
        vars(args).update(settings)
        changes = {name: value for name, value in changes.items() if name in self.arguments}
        return self.method(**self.arguments | changes | {"dataset": dataset, "args": args})

    def tokenize(self, dataset: Data) -> Data:
        """Format and tokenize the rows, but leave them whole and in their order."""
        return self._call(dataset, {"max_length": None, "shuffle_dataset": False}, packing=False)

    def finish(self, dataset: Data, truncation: Truncation | None = None) -> Data:
        """Do what follows tokenizing: cut, pack and shuffle the rows."""
        if isinstance(dataset, Dataset) and len(dataset) == 0:  # the label check says that no row is left
            return dataset
        if truncation is not None and not self.is_packed:
            with global_then_local_main_first():
                cut = truncation.cut_in_arrow(dataset)
            if cut is not None:
                return self._call(cut, {"max_length": None}, formatting_func=None)
        return self._call(dataset, {}, formatting_func=None)
