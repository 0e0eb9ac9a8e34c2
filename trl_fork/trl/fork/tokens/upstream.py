"""Have a trainer's own `_prepare_dataset` do one half of its work."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trl.trainer.utils import global_then_local_main_first

from ..data.layouts.known import USUAL_CHATS
from ..data.layouts.storage import Data, column_names, without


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

    def formatted(self, dataset: Data, text_field: str, keeps_others: bool) -> Data:
        """Write what `formatting_func` makes of each row in place of the row or, if it `keeps_others`, of its conversation."""
        function = self.arguments["formatting_func"]
        replaced = {"prompt", "completion", *USUAL_CHATS} if keeps_others else set(column_names(dataset))
        with global_then_local_main_first():
            dataset = dataset.map(lambda row: {text_field: function(row)})
        return without(dataset, *replaced - {text_field})

    def tokenize(self, dataset: Data) -> Data:
        """Give the rows their tokens or labels, but leave them whole and in their order."""
        return self._call(dataset, {"max_length": None, "shuffle_dataset": False}, packing=False, formatting_func=None)

    def finish(self, dataset: Data, max_length: int | None) -> Data:
        """Do what follows tokenizing: pack and shuffle the rows, or pair them for KTO's KL term."""
        return self._call(dataset, {"max_length": max_length}, formatting_func=None)
