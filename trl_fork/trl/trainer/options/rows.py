"""How rows are read."""

import json
from dataclasses import dataclass, field
from typing import Any

from ..base_config import _BaseConfig


@dataclass
class RowOptions(_BaseConfig):
    dataset_columns: dict[str, Any] | str | None = field(
        default=None,
        metadata={
            "help": "For a column name that trl knows, the dataset's column that holds it, such as `{'prompt': "
            "'frage'}`. `None` leaves a column out."
        },
    )
    skip_bad_rows: bool = field(default=False, init=False)  # a command's flag of that name sets it

    def __post_init__(self) -> None:
        if isinstance(self.dataset_columns, str):
            self.dataset_columns = json.loads(self.dataset_columns)
        super().__post_init__()
