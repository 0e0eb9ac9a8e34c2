"""How the passes over a whole dataset grow with its size: the label check, the image check and the file loader."""

import argparse
import csv
import json
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoTokenizer

from tests.tiny_checkpoints import assistant, checkpoint, image, user
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.data_files import load_data_file

from .harness import SMOLLM, arguments, print_row, sampled_memory, timed


def _rows(count: int) -> Iterator[dict[str, str]]:
    rng, words = random.Random(0), "the a river café stone walks under, over why blue seven quickly".split()
    for _ in range(count):
        yield {key: " ".join(rng.choices(words, k=rng.randint(5, 60))) for key in ("prompt", "completion")}


def _chats(count: int) -> Iterator[dict[str, Any]]:
    return ({"prompt": user(row["prompt"]), "completion": assistant(row["completion"])} for row in _rows(count))


def labels(folder: Path) -> None:
    print_row("rows", "preparation s", "check s", "check / preparation", "check MiB")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = checkpoint(vocab_size=len(tokenizer))
    for count in (10_000, 100_000):
        dataset = datasets.Dataset.from_generator(_chats, gen_kwargs={"count": count})
        preparing, trainer = timed(
            partial(SFTTrainer, model, SFTConfig(**arguments()), None, dataset, None, tokenizer)
        )
        checking, report = timed(trainer.check_labels)
        if report.findings or report.rows != count:
            raise SystemExit(str(report))
        print_row(count, preparing, checking, checking / preparing, sampled_memory(trainer.check_labels))


def images(folder: Path) -> None:
    print_row("rows", "check s", "ms a row", "ms to decode and preprocess an image")
    rng, paths = random.Random(0), [str(folder / f"{number}.jpg") for number in range(500)]
    for path in paths:
        image(rng.randint(300, 800), rng.randint(300, 800)).save(path)
    row = {"prompt": user("What is this?"), "chosen": assistant("A cat."), "rejected": assistant("A dog.")}
    model = checkpoint("qwen2_vl")
    for count in (1_000, 10_000):
        dataset = datasets.Dataset.from_list([row | {"image": paths[number % len(paths)]} for number in range(count)])
        seconds, trainer = timed(partial(DPOTrainer, model, None, DPOConfig(**arguments()), None, dataset))
        collating, _ = timed(partial(trainer.data_collator, list(dataset.select(range(20)))))
        print_row(count, seconds, 1000 * seconds / count, 1000 * collating / 20)


def files(folder: Path) -> None:
    print_row("format", "rows", "seconds", "µs a row", "MiB")
    for suffix in ("csv", "jsonl"):
        for count in (100_000, 1_000_000):
            path = folder / f"{count}.{suffix}"
            with path.open("w", newline="", encoding="utf-8") as file:
                if suffix == "csv":
                    csv.writer(file).writerow(["prompt", "completion"])
                    csv.writer(file).writerows(row.values() for row in _rows(count))
                else:
                    file.writelines(json.dumps(row) + "\n" for row in _rows(count))
            times: list[float] = []

            def load(path: Path = path, times: list[float] = times) -> None:
                times.append(timed(partial(load_data_file, path))[0])

            memory = sampled_memory(load)
            print_row(suffix, count, times[0], 1e6 * times[0] / count, memory)


def main() -> None:
    benchmarks = {"labels": labels, "images": images, "files": files}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=list(benchmarks))
    benchmark = benchmarks[parser.parse_args().what]
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder, "cache")
        benchmark(Path(folder))


if __name__ == "__main__":
    main()
