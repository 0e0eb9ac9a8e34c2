"""How long a sequence a model can read."""

from torch import nn
from transformers import PreTrainedModel


def position_limit(model: PreTrainedModel) -> int | None:
    """Return the number of positions of a model that looks them up in a table. Rotary positions have no such end."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    tables = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and ("position" in name or name.endswith("wpe")) and "vis" not in name
    ]
    return limit if limit and any(table.num_embeddings >= limit for table in tables) else None
