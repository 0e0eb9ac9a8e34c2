"""Generation during evaluation, batched by length, against plain `generate` in dataset order and row by row."""

import argparse
import random
import statistics
import tempfile

from datasets import Dataset

from trl import SFTConfig, SFTTrainer

from .harness import SMOLLM, arguments, print_row, timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--new_tokens", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    rng = random.Random(0)
    story = "The old ferry crossed the river at dawn. "  # 9 tokens
    prompts = [story * rng.choice([1, 1, 2, 3, 5, 8, 13, 21]) + "Then" for _ in range(options.rows)]
    dataset = Dataset.from_dict({"prompt": prompts, "completion": [" it sank."] * len(prompts)})
    lengths = {"max_new_tokens": options.new_tokens, "min_new_tokens": options.new_tokens}

    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(**arguments(predict_with_generate=True, generation_kwargs=lengths, output_dir=folder))
        trainer = SFTTrainer(SMOLLM, args, train_dataset=dataset)
        model, tokenizer = trainer.model.eval(), trainer.processing_class

        def plain(size: int) -> list[list[int]]:
            answers = []
            for start in range(0, len(prompts), size):
                inputs = tokenizer(
                    prompts[start : start + size], padding=True, padding_side="left", return_tensors="pt"
                )
                with trainer.accelerator.autocast():
                    output = model.generate(**inputs.to(model.device), do_sample=False, use_cache=True, **lengths)
                answers += output[:, -options.new_tokens :].tolist()
            return answers

        ways = {
            "by length": lambda: trainer.predict(dataset).predictions.tolist(),
            "dataset order": lambda: plain(args.per_device_eval_batch_size),
            "row by row": lambda: plain(1),
        }
        runs = [{name: timed(way) for name, way in ways.items()} for _ in range(options.repeats)]
    seconds = {name: statistics.median(run[name][0] for run in runs) for name in ways}
    print_row("batches", "seconds", "× slower than by length", "answers equal to those row by row")
    for name in ways:
        equal = sum(a == b for a, b in zip(runs[0][name][1], runs[0]["row by row"][1], strict=True))
        print_row(name, seconds[name], seconds[name] / seconds["by length"], f"{equal} of {len(prompts)}")


if __name__ == "__main__":
    main()
