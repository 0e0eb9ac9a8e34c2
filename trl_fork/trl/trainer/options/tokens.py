"""Adding to the vocabulary."""

from dataclasses import dataclass, field

from ..base_config import _BaseConfig


@dataclass
class TokenOptions(_BaseConfig):
    special_tokens: list[str] | None = field(
        default=None,
        metadata={
            "help": "Tokens to add to the vocabulary, such as those of a `.jinja` chat template. With a LoRA, their "
            "embedding rows are trained too."
        },
    )
