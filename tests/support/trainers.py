"""Build any of the trainers on a tiny checkpoint."""

import importlib
import inspect

import torch
from datasets import Dataset

from tests.support.tiny_checkpoints import arguments, checkpoint


_SMALL = {
    "GRPO": {"num_generations": 2, "max_completion_length": 4, "per_device_train_batch_size": 4},
    "PPO": {"response_length": 4, "num_sample_generations": 0, "per_device_train_batch_size": 4},
}
_SMALL["RLOO"] = _SMALL["GRPO"]


def parity(completion_ids, **kwargs):
    return [float(sum(ids) % 2) for ids in completion_ids]


def build(name, rows, model=None, **options):
    """
    Return the trainer `name`, such as "sft", on a dataset or a list of rows.

    An option goes to the trainer's constructor if that takes it, and otherwise to its config.
    """
    name = "Reward" if name.lower() == "reward" else name.upper()
    module = importlib.import_module("trl.experimental.ppo" if name == "PPO" else "trl")
    trainer = options.pop("trainer_class", None) or getattr(module, f"{name}Trainer")
    names = inspect.signature(getattr(module, f"{name}Trainer")).parameters
    own = {key: options.pop(key) for key in list(options) if key in names}
    if "reward_funcs" in names and "reward_model" not in own:
        own.setdefault("reward_funcs", parity)
    args = getattr(module, f"{name}Config")(**arguments(**_SMALL.get(name, {}) | options))
    dataset = Dataset.from_list(rows, on_mixed_types="use_json") if isinstance(rows, list) else rows
    return trainer(model=model or checkpoint(), args=args, train_dataset=dataset, **own)


def texts(trainer):
    """The whole text, and the trained text, of each sequence of the first batch."""
    batch, decode = next(iter(trainer.get_eval_dataloader(trainer.train_dataset))), trainer.processing_class.decode
    trained = batch["labels"] != -100 if "labels" in batch else batch["completion_mask"].bool()
    real = batch.get("attention_mask", torch.ones_like(trained)).bool()
    return [(decode(ids[seen]), decode(ids[mask])) for ids, seen, mask in zip(batch["input_ids"], real, trained)]  # noqa: B905


def trained_weights(trainer, **kwargs):
    """Train, and return every weight that can change, as one vector."""
    trainer.train(**kwargs)
    return torch.cat(
        [weight.detach().flatten().cpu() for weight in trainer.model.parameters() if weight.requires_grad]
    )
