"""From a `Dataset` of chat rows to the end of the first step, on a tiny model: the release against the fork."""

import argparse
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from scripts.series.project import Project

from .harness import SMOLLM, Side, arguments, print_row, sampled_memory


_WORDS = "the a river café stone walks under, over why blue seven quickly".split()


def _chats(count: int, trainer: str) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for _ in range(count):
        question, *answers = (" ".join(rng.choices(_WORDS, k=rng.randint(5, 60))) for _ in range(3))
        names = ["completion"] if trainer == "SFT" else ["chosen", "rejected"]
        turns = {name: [{"role": "assistant", "content": text}] for name, text in zip(names, answers, strict=False)}
        yield {"prompt": [{"role": "user", "content": question}], **turns}


def build(trainer: str, count: int) -> Any:
    import datasets
    from transformers import AutoTokenizer

    import trl
    from tests.support.tiny_checkpoints import checkpoint

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = checkpoint(vocab_size=len(tokenizer))
    dataset = datasets.Dataset.from_generator(_chats, gen_kwargs={"count": count, "trainer": trainer})
    datasets.disable_caching()
    # One row in ten is cut
    args = getattr(trl, f"{trainer}Config")(**arguments(max_steps=1, max_length=140, per_device_train_batch_size=1))

    def start() -> None:
        getattr(trl, f"{trainer}Trainer")(model, args=args, train_dataset=dataset, processing_class=tokenizer).train()

    return partial(sampled_memory, start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[10_000, 100_000])
    counts = parser.parse_args().counts
    print_row("trainer", "rows", "stock s", "fork s", "speed ×", "stock MiB", "fork MiB")
    with Side(Project().pin().release) as stock, Side() as fork:
        for trainer in ("SFT", "DPO"):
            for count in (100, *counts):  # the first warms up
                results = []
                for side in (stock, fork):
                    side.connection.send(partial(build, trainer, count))
                    results.append(side.ask("time"))
                    side.connection.send("done")
                (old, old_memory), (new, new_memory) = results
                if count in counts:
                    print_row(trainer, count, old, new, old / new, round(old_memory), round(new_memory))


if __name__ == "__main__":
    main()
