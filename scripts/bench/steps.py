"""Time whole steps of `train()` with stock trl's defaults, and with `max_tokens_per_pass="auto"`. See cases.py."""

import argparse
import gc
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from .harness import SMOLLM, print_row, report, results_of


_WARM = 2  # steps


def _time(case: str, options: argparse.Namespace) -> dict[str, Any]:
    import torch
    from transformers import TrainerCallback

    from .cases import trainer_of

    has_gpu, ends = torch.cuda.is_available(), []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if has_gpu:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    gc.collect()
    if has_gpu:
        torch.cuda.empty_cache()
    settings = {"per_device_train_batch_size": options.batch, "gradient_accumulation_steps": options.accumulation}
    settings |= {"max_tokens_per_pass": "auto"} if options.side == "auto" else {}
    trainer = trainer_of(case, options.data, options.tokenizer, max_steps=_WARM + options.steps, **settings)
    trainer.add_callback(Clock())
    trainer.train()
    seconds = statistics.median(end - start for start, end in pairwise(ends[_WARM - 1 :]))
    return {"case": case, "seconds": seconds, "norm": trainer.state.log_history[0]["grad_norm"]}


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with gsm8k/, banking77/ and sign_digits/")
    parser.add_argument("cases", nargs="+", metavar="MODEL:TRAINER:DATA")
    parser.add_argument("--tokenizer", default=SMOLLM, help="of the random models")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--accumulation", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4, help="to take the median of")
    parser.add_argument("--side", choices=["stock", "default", "auto"], help="run only this side, in this process")
    options = parser.parse_args(words)
    if options.side:
        # Stock trl has no PPO, so there the fork's defaults stand in for it
        for case in options.cases:
            if options.side == "auto" or (":ppo:" in case) == (options.side == "default"):
                report(_time(case, options))
        return
    sides = ["stock", *["default"] * any(":ppo:" in case for case in options.cases), "auto"]
    runs = [run for side in sides for run in results_of(__spec__.name, [*words, "--side", side], side == "stock")]
    print_row("Case", "Stock, s", '"auto", s', "Gain", "First gradient norms")
    for case in options.cases:
        stock, auto = (run for run in runs if run["case"] == case)
        gain, norms = stock["seconds"] / auto["seconds"], f"{stock['norm']:.4g} and {auto['norm']:.4g}"
        print_row(case, stock["seconds"], auto["seconds"], f"{gain:.1f}×", norms)


if __name__ == "__main__":
    main(sys.argv[1:])
