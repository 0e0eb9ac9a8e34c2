"""
DPO on Qwen2-VL or Qwen2.5-VL with your own rows and your own collator.

    python examples/dpo_qwen2_vl.py Qwen/Qwen2-VL-2B-Instruct

The rows here have no image at all: the collator draws one from each row's `colour`.
"""

import argparse
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoProcessor

from trl import DPOConfig, DPOTrainer


COLOURS = ["red", "green", "blue", "yellow"]


@dataclass
class ColourCollator:
    processor: Any

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        question = [{"type": "image"}, {"type": "text", "text": "What colour is this?"}]
        prompt = self.processor.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True
        )
        images = [Image.new("RGB", (row["size"], 56), row["colour"]) for row in rows] * 2
        # All chosen sequences come first, then all rejected ones in the same order
        answers = [f"It is {row[key]}.<|im_end|>" for key in ("colour", "wrong_colour") for row in rows]
        texts = [prompt + answer for answer in answers]
        batch = self.processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt")

        answer_lengths = torch.tensor([len(ids) for ids in self.processor.tokenizer(answers)["input_ids"]])
        starts = batch["attention_mask"].sum(1) - answer_lengths
        is_answer = torch.arange(batch["input_ids"].size(1)) >= starts[:, None]
        return {**batch, "completion_mask": batch["attention_mask"] * is_answer}


def main(argv: list[str] | None = None) -> DPOTrainer:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a folder or a Hub id")
    parser.add_argument("--output_dir", default="out/dpo-qwen2-vl")
    parser.add_argument("--max_steps", type=int, default=20)
    parser.add_argument("--learning_rate", type=float, default=1e-6)
    options = vars(parser.parse_args(argv))
    checkpoint = options.pop("checkpoint")

    rows = [
        {"colour": colour, "wrong_colour": COLOURS[n - 1], "size": 56 + 28 * n} for n, colour in enumerate(COLOURS)
    ]
    args = DPOConfig(
        dataset_kwargs={"skip_prepare_dataset": True},
        bf16=torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **options,
    )
    collator = ColourCollator(AutoProcessor.from_pretrained(checkpoint))
    trainer = DPOTrainer(checkpoint, args=args, data_collator=collator, train_dataset=Dataset.from_list(rows))
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
