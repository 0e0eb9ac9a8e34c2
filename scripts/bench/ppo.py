"""One PPO update with a vocabulary of 152k: the fork against the release that its trainer comes from."""

import argparse
import random
from collections.abc import Callable
from functools import partial

from scripts.series.project import Project

from .harness import Side, arguments, compare, print_row


def build(batch: int, accumulation: int, prompt: int, response: int, hidden: int, layers: int) -> Callable[[], None]:
    import torch
    import transformers
    from datasets import Dataset

    from tests.support.tiny_checkpoints import load
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    # The release lacks a name that current transformers reads. It does not change what is computed.
    if not hasattr(ppo_trainer.PolicyAndValueWrapper, "is_activation_checkpointing"):
        ppo_trainer.PolicyAndValueWrapper.is_activation_checkpointing = False  # type: ignore[assignment]
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": layers,
        "vocab_size": 151_936,
    }
    config = transformers.LlamaConfig(**sizes, num_attention_heads=hidden // 32, num_labels=1, pad_token_id=0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        policy = transformers.LlamaForCausalLM(config)
        reward, value = (transformers.LlamaForSequenceClassification(config) for _ in range(2))
    rows = [random.choices(range(10, 40000), k=prompt) for _ in range(batch * accumulation)]
    options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation, "num_ppo_epochs": 1}
    args = PPOConfig(
        **arguments(total_episodes=len(rows), response_length=response, num_sample_generations=0, **options)
    )
    trainer = PPOTrainer(args, load()[1], policy, None, reward, Dataset.from_dict({"input_ids": rows}), value)

    def update() -> None:
        trainer.train()

    return update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"batch": 4, "accumulation": 2, "prompt": 128, "response": 32, "hidden": 64, "layers": 2, "repeats": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = vars(parser.parse_args())
    repeats = options.pop("repeats")
    with Side(Project().pin().carried["trl/experimental/ppo"]) as stock, Side() as fork:
        old, new = compare({"stock": stock, "fork": fork}, partial(build, **options), repeats).values()
    print_row("stock s", "speed ×", "stock MiB", "fork MiB", "memory ×")
    print_row(old.seconds, old.seconds / new.seconds, round(old.memory), round(new.memory), old.memory / new.memory)


if __name__ == "__main__":
    main()
