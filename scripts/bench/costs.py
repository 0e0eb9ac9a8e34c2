"""Two costs that whole steps hide: the time of the run's watch, and the memory of keys that are copied for branches."""

import time
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset

from tests.support.tiny_checkpoints import checkpoint
from trl import SFTConfig, SFTTrainer
from trl.fork.checks.run.watch import RunWatch

from .harness import SMOLLM, arguments, print_row
from .measures import MEASURES


def watch() -> None:
    """The shortest run in which every check takes place, with steps of 16 tokens."""
    spent, check = [], RunWatch._check

    def timed_check(*args: Any) -> None:
        start = time.perf_counter()
        check(*args)
        spent.append(time.perf_counter() - start)

    rows = Dataset.from_dict({"input_ids": [list(range(100, 115)) + [2]] * 22})
    options = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "gradient_checkpointing": False}
    trainer = SFTTrainer(SMOLLM, SFTConfig(**arguments(**options)), train_dataset=rows)
    with patch.object(RunWatch, "_check", timed_check):
        seconds = trainer.train().metrics["train_runtime"]
    print_row("watch", f"{sum(spent):.3f} s of {seconds:.1f} s", f"{sum(spent) / seconds:.2%}")


def keys() -> None:
    """64 completions of 50 tokens on a prompt of 4,000, through two layers with the keys of an 8B model."""
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
    generator = torch.Generator().manual_seed(0)
    ids = torch.cat([torch.full((64, 4000), 9), torch.randint(9, 200, (64, 50), generator=generator)], dim=1)
    rows = Dataset.from_dict({"input_ids": ids.tolist()})
    for name, copies in {"bounded": 4, "all keys at once": 1000}.items():
        args = SFTConfig(**arguments(prefix_sharing=True, gradient_checkpointing=False))
        backbone = SFTTrainer(checkpoint(**sizes), args, train_dataset=rows).model.model
        ids = ids.to(backbone.device)
        with patch("trl.fork.compute.sharing.chains._MOST_COPIES", copies), MEASURES["profile"]() as measured:
            output = backbone(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
            output.last_hidden_state.sum().backward()
        print_row(name, f"{measured[0]:,.0f} MiB")


if __name__ == "__main__":
    watch()
    keys()
