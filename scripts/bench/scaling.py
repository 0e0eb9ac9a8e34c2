"""How the passes over a whole dataset grow with its size: reading rows, the two checks and the file loader."""

import argparse
import copy
import csv
import json
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from tests.support.tiny_checkpoints import assistant, checkpoint, image, user
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.data_files import load_data_file
from trl.fork.data.layouts.reader import Reader
from trl.fork.data.sources.mixture import Mixture, mix
from trl.fork.data.sources.sources import Entry, Loading
from trl.fork.data.task import Task

from .harness import SMOLLM, arguments, print_row, sampled_memory, timed


SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def _rows(count: int) -> Iterator[dict[str, str]]:
    rng, words = random.Random(0), "the a river café stone walks under, over why blue seven quickly".split()
    for _ in range(count):
        yield {key: " ".join(rng.choices(words, k=rng.randint(5, 60))) for key in ("prompt", "completion")}


def _chats(count: int) -> Iterator[dict[str, Any]]:
    return ({"prompt": user(row["prompt"]), "completion": assistant(row["completion"])} for row in _rows(count))


def _alpaca(count: int) -> Iterator[dict[str, str]]:
    return ({"instruction": row["prompt"], "input": "", "output": row["completion"]} for row in _rows(count))


def _measured(step: Callable[[], Any]) -> tuple[float, float, Any]:
    """The seconds, the MiB and the result of one run."""
    runs = []
    memory = sampled_memory(lambda: runs.append(timed(step)))
    seconds, result = runs[0]
    return seconds, memory, result


def labels(folder: Path) -> None:
    print_row("rows", "preparation s", "with no check s", "MiB", "report s")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = checkpoint(vocab_size=len(tokenizer))
    for count in (10_000, 100_000):
        dataset = datasets.Dataset.from_generator(_chats, gen_kwargs={"count": count})
        checked, unchecked = (SFTConfig(**arguments(check_dataset_labels=check)) for check in (None, False))
        bare, _ = timed(partial(SFTTrainer, model, unchecked, None, dataset, None, tokenizer))
        preparing, memory, trainer = _measured(partial(SFTTrainer, model, checked, None, dataset, None, tokenizer))
        reporting, report = timed(trainer.check_labels)
        if report.findings or report.rows != count:
            raise SystemExit(str(report))
        print_row(count, preparing, bare, memory, reporting)


def images(folder: Path) -> None:
    print_row("processor", "rows", "largest image", "ms a row", "MiB", "ms to decode and preprocess an image")
    rng, paths = random.Random(0), [str(folder / f"{number}.jpg") for number in range(500)]
    for path in paths:
        image(rng.randint(300, 800), rng.randint(300, 800)).save(path)
    photo = str(folder / "photo.jpg")
    Image.new("RGB", (8000, 6000)).save(photo)
    row = {"prompt": user("What is this?"), "chosen": assistant("A cat."), "rejected": assistant("A dog.")}
    for name, model in {"Qwen2-VL": checkpoint("qwen2_vl"), "SmolVLM": SMOLVLM}.items():
        processor, policy = AutoProcessor.from_pretrained(model), AutoModelForImageTextToText.from_pretrained(model)
        reference = copy.deepcopy(policy)
        for count, has_photo in ((1_000, False), (10_000, False), (1_000, True)):
            files = [photo if has_photo and number == 500 else paths[number % len(paths)] for number in range(count)]
            dataset = datasets.Dataset.from_list([row | {"image": file} for file in files])
            args = DPOConfig(**arguments(max_length=32_768))
            build = partial(DPOTrainer, policy, reference, args, train_dataset=dataset, processing_class=processor)
            seconds, memory, trainer = _measured(build)
            collating, _ = timed(partial(trainer.data_collator, list(dataset.select(range(5)))))
            largest = "48 MP" if has_photo else "0.6 MP"
            print_row(name, count, largest, 1000 * seconds / count, memory, 1000 * collating / 5)


def files(folder: Path) -> None:
    print_row("format", "rows", "seconds", "against datasets", "MiB")
    for suffix in ("csv", "jsonl"):
        for count in (100_000, 1_000_000):
            path = folder / f"{count}.{suffix}"
            with path.open("w", newline="", encoding="utf-8") as file:
                if suffix == "csv":
                    csv.writer(file).writerow(["prompt", "completion"])
                    csv.writer(file).writerows(row.values() for row in _rows(count))
                else:
                    file.writelines(json.dumps(row) + "\n" for row in _rows(count))
            seconds, memory, _ = _measured(partial(load_data_file, path))
            plain, _ = timed(partial(datasets.load_dataset, suffix.removesuffix("l"), data_files=str(path)))
            print_row(suffix, count, seconds, seconds / plain, memory)


def _mix(entries: list[Entry]) -> Mixture:
    return mix(entries, Loading(Reader(Task.SFT)))


def mixtures(folder: Path) -> None:
    print_row("files", "rows", "seconds", "MiB")
    for count in (50, 500):
        entries = []
        for number in range(count):
            path = folder / f"{count}_{number}.jsonl"
            rows = (_alpaca, _rows)[number % 2](200)
            path.write_text("".join(json.dumps(row | {"id": f"{count} {number}"}) + "\n" for row in rows))
            entries.append(Entry(str(path)))
        seconds, memory, mixture = _measured(partial(_mix, entries))
        print_row(count, len(mixture.train), seconds, memory)


def main() -> None:
    benchmarks = {"labels": labels, "images": images, "files": files, "mixtures": mixtures}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=list(benchmarks))
    benchmark = benchmarks[parser.parse_args().what]
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder, "cache")
        benchmark(Path(folder))


if __name__ == "__main__":
    main()
