"""
Teach a real model to answer briefly, once with SFT and once with DPO. It takes a few minutes on a CPU.

    python examples/demo.py [MODEL]
"""

import argparse
from pathlib import Path
from typing import Any

import torch

from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.data_files import load_data_file


DATA = Path(__file__).parent / "data"
COMMON: dict[str, Any] = {
    "per_device_train_batch_size": 4,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "bf16": torch.cuda.is_available(),
    "activation_checkpointing": False,
    "dataloader_pin_memory": False,
    "save_strategy": "no",
    "report_to": "none",
}


def sft(model: str) -> tuple[float, float]:
    """Check the labels, and score generated answers before and after training."""
    args = SFTConfig(
        "out/demo-sft",
        learning_rate=1e-4,
        check_dataset_labels=True,
        predict_with_generate=True,
        generation_kwargs={"max_new_tokens": 16},
        **COMMON,
    )
    train, held_out = (load_data_file(DATA / f"capitals_{split}.jsonl") for split in ("train", "eval"))
    trainer = SFTTrainer(model, args, train_dataset=train, eval_dataset=held_out)
    before = trainer.evaluate()
    trainer.train()
    return before["eval_exact_match"], trainer.evaluate()["eval_exact_match"]


def dpo(model: str) -> tuple[float, float]:
    """Train with each shared prefix computed once, and measure the preference margin on pairs that are held out."""
    pairs = load_data_file(DATA / "preferences.jsonl", task="dpo").train_test_split(test_size=8, seed=0)
    args = DPOConfig("out/demo-dpo", learning_rate=1e-5, prefix_sharing=True, **COMMON)
    trainer = DPOTrainer(model, args=args, train_dataset=pairs["train"], eval_dataset=pairs["test"])
    before = trainer.evaluate()
    trainer.train()
    return before["eval_rewards/margins"], trainer.evaluate()["eval_rewards/margins"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    results = {"SFT exact match": sft(name), "DPO preference margin": dpo(name)}
    print("\nOn held-out rows, before and after training:")
    for measure, (start, end) in results.items():
        print(f"  {measure}: {start:.2f} -> {end:.2f}")
    print("The generated answers are in out/demo-sft/generations/.")
