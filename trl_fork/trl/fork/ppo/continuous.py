"""Sample with transformers' continuous batching, in which a finished response costs nothing more."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from ..common.isolation import forked_rng
from .batches import Batch, plain_model


def sample_continuously(policy: PreTrainedModel, prompts: Batch, config: Any, responses: Tensor) -> None:
    """Write a response to each prompt into `responses`. The policy keeps its precision."""
    if prompts.extras:
        raise ValueError(
            f"`use_transformers_continuous_batching` takes only text, but the batch has {sorted(prompts.extras)}. Turn "
            "it off."
        )
    ids, _ = prompts.unpadded()
    seed = int(torch.randint(2**31, ()))
    batching = transformers.ContinuousBatchingConfig(
        seed=seed, drop_unsupported_processors=False, max_batch_tokens=512
    )
    # Left to itself, the cache would take the memory that training needs
    pages = sum(math.ceil((len(row) + config.max_new_tokens) / batching.page_size) for row in ids)
    batching.num_blocks = 2 * pages
    with forked_rng(responses.device):
        outputs = plain_model(policy).generate_batch(
            ids, generation_config=config, continuous_batching_config=batching, progress_bar=False
        )
    if len(outputs) < len(ids) or any(output.error for output in outputs.values()):
        raise RuntimeError(
            "Continuous batching failed, as logged above. Turn off `use_transformers_continuous_batching`."
        )
    for row, output in zip(responses, outputs.values(), strict=True):
        row[: len(output.generated_tokens)] = torch.tensor(output.generated_tokens)
