"""Time three epochs of LoRA DPO on four photos, loading included, and count the tiles that the vision tower runs."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

from .harness import print_row, report, results_of


_CASE = "HuggingFaceTB/SmolVLM-256M-Instruct:dpo:sign_digits"
_SIDES = {"stock": "Stock", "default": "No flag", "auto": '"auto"'}


def _run(data: Path, side: str) -> dict[str, Any]:
    from .cases import trainer_of

    start, tiles = time.perf_counter(), Counter[str]()
    options = {"max_tokens_per_pass": "auto"} if side == "auto" else {}
    trainer = trainer_of(_CASE, data, "", size=4, per_device_train_batch_size=2, num_train_epochs=3, **options)

    def count(module: Any, args: Any, output: Any) -> None:
        tiles["forward"] += len(output)
        if output.requires_grad:
            output.register_hook(lambda gradient: tiles.update(backward=len(gradient)))

    trainer.model.get_base_model().model.vision_model.encoder.layers[0].layer_norm1.register_forward_hook(count)
    loss = trainer.train().training_loss
    return {
        "seconds": time.perf_counter() - start,
        "loss": loss,
        "runs": [tiles["forward"] / 4, tiles["backward"] / 4],
    }


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with sign_digits/")
    parser.add_argument("--side", choices=list(_SIDES), help="run only this side, in this process")
    options = parser.parse_args(words)
    if options.side:
        report(_run(options.data, options.side))
        return
    runs = {side: results_of(__spec__.name, [*words, "--side", side], side == "stock")[0] for side in _SIDES}
    print_row("", "Forward", "Backward", "Seconds", "Gain", "Loss")
    for side, run in runs.items():
        gain = runs["stock"]["seconds"] / run["seconds"]
        print_row(_SIDES[side], *run["runs"], run["seconds"], f"{gain:.1f}×", f"{run['loss']:.5f}")


if __name__ == "__main__":
    main(sys.argv[1:])
