"""Call the data collator on dataset rows, and keep the model inputs of what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.logging import get_logger
from transformers import DataCollatorWithPadding, PreTrainedModel, PreTrainedTokenizerBase

from .batches import backbone, input_names, plain_model


logger = get_logger(__name__)


@dataclass
class PromptCollator:
    """
    Args:
        collator (`Callable`):
            The user's collator, or the default one. Only a plain `DataCollatorWithPadding` has columns kept from it,
            since it cannot pad text.
        tokenizer ([`~transformers.PreTrainedTokenizerBase`]):
            The policy's tokenizer.
        names (`set[str]`):
            The inputs that at least one of the models takes.
    """

    collator: Callable[[list[Any]], Any]
    tokenizer: PreTrainedTokenizerBase
    names: set[str]

    @classmethod
    def for_models(
        cls, collator: Any, tokenizer: PreTrainedTokenizerBase, policy: PreTrainedModel, *others: Any
    ) -> "PromptCollator":
        modules = [plain_model(policy), *(backbone(model) for model in (policy, *others) if model is not None)]
        return cls(collator, tokenizer, {"input_ids", "attention_mask"}.union(*map(input_names, modules)))

    @property
    def only_pads(self) -> bool:
        return type(self.collator).__call__ is DataCollatorWithPadding.__call__

    def _guess_mask(self, ids: torch.Tensor) -> torch.Tensor:
        """Take the runs of the pad token at either end for padding."""
        is_real = (ids != self.tokenizer.pad_token_id).long() if self.tokenizer.pad_token else torch.ones_like(ids)
        return is_real.cummax(-1).values * is_real.flip(-1).cummax(-1).values.flip(-1)

    def _paddable(self, row: Mapping[str, Any]) -> dict[str, Any]:
        if "input_ids" not in row:
            raise ValueError(f"A row has the columns {list(row)}, but no `input_ids`. Tokenize the prompts.")
        row = {key: value for key, value in row.items() if key in self.names}
        if "attention_mask" not in row and self.tokenizer.pad_token not in (
            self.tokenizer.eos_token,
            self.tokenizer.bos_token,
        ):
            row["attention_mask"] = self._guess_mask(torch.as_tensor(row["input_ids"])).tolist()
        return row

    def __call__(self, rows: list[Any]) -> dict[str, Any]:
        batch = self.collator([self._paddable(row) for row in rows] if self.only_pads else rows)
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or len(ids) != len(rows):
            raise ValueError(
                "A PPO collator must return a dictionary with `input_ids` and `attention_mask`, as tensors of shape "
                "(rows, length) with the rows in the order given, and with any other inputs of the models."
            )
        columns = {*rows[0], "labels", "token_type_ids"} if isinstance(rows[0], Mapping) else set()
        if unused := [
            key for key in batch if key not in self.names | columns and isinstance(batch[key], torch.Tensor)
        ]:
            logger.warning_once(
                f"The collator returns {unused}, which no model takes as an input, so they are unused."
            )
        inputs = {key: value for key, value in batch.items() if key in self.names}
        if "attention_mask" not in inputs:
            inputs["attention_mask"] = self._guess_mask(ids)
            if self.tokenizer.pad_token == self.tokenizer.eos_token and not inputs["attention_mask"][:, -1].all():
                raise ValueError(
                    "The collator returns no `attention_mask`, and a prompt ends in EOS, which is also the pad token, "
                    "so its length is unknown. Return an `attention_mask`."
                )
        return inputs
