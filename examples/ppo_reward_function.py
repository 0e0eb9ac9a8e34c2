"""
PPO with a reward function and no reward model: teach a real model to answer without the letter "e".

    python examples/ppo_reward_function.py [--model MODEL] [--updates N]
"""

import argparse
import re
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from trl.experimental.ppo import PPOConfig, PPOTrainer


THINGS = "cat dog horse whale piano guitar bicycle train river volcano library bakery cloud comet lemon ladder".split()


def avoids_e(completions: list[Any], **kwargs: Any) -> list[float]:
    """The share of an answer's words that have no "e". A repeated word counts once, and a short answer as ten words."""
    answers = [re.findall("[a-z]+", completion[0]["content"].lower()) for completion in completions]
    return [len({word for word in words if "e" not in word}) / max(len(words), 10) for words in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--updates", type=int, default=30)
    options = parser.parse_args()

    system = {"role": "system", "content": "Be helpful."}
    prompts = [[system, {"role": "user", "content": f"What is a {thing}?"}] for thing in THINGS]
    args = PPOConfig(
        "out/ppo",
        max_steps=options.updates,
        per_device_train_batch_size=16,
        num_ppo_epochs=1,
        learning_rate=4e-5,
        lr_scheduler_type="constant",
        kl_coef=0.005,
        response_length=12,
        stop_token="eos",
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        num_sample_generations=2,
        save_strategy="no",
        report_to="none",
    )
    critic = AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=1, dtype=torch.float32)
    torch.nn.init.zeros_(critic.score.weight)  # random values would drown out the first rewards
    dataset = Dataset.from_dict({"prompt": prompts})
    trainer = PPOTrainer(
        args,
        AutoTokenizer.from_pretrained(options.model),
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        value_model=critic,
        reward_funcs=[avoids_e],
        train_dataset=dataset,
        eval_dataset=dataset.select(range(4)),
    )
    trainer.train()

    scores = [entry["objective/scores"] for entry in trainer.state.log_history]
    print("Mean reward of each update:", " ".join(f"{score:.2f}" for score in scores))


if __name__ == "__main__":
    main()
