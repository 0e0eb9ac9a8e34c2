"""Time ms-swift's LoRA SFT and DPO, which is installed in an environment of its own."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from .harness import SMOLLM


# As trl's defaults are. The `dummy` template adds no text, so both sides train on the same tokens.
_OPTIONS = (
    "--tuner_type lora --lora_rank 8 --lora_dropout 0 --model_type llama --template dummy --torch_dtype float32 --bf16 false "
    "--check_model false --fp16 false --use_cpu true --attn_impl sdpa --use_logits_to_keep true --gradient_checkpointing true "
    "--dataloader_num_workers 0 --logging_steps 1 --save_strategy no --report_to none"
)


def _as_turns(row: dict[str, Any]) -> dict[str, Any]:
    answer = row.get("chosen") or row["completion"]
    turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": answer}]
    return {"messages": turns} | ({"rejected_response": row["rejected"]} if "rejected" in row else {})


def step_seconds(command: Path, rows: list[dict[str, Any]], batch: int, accumulation: int, repeats: int) -> float:
    """The median time from one step's log line to the next, which leaves the first step out."""
    model = snapshot_download(SMOLLM, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "rows.jsonl")
        with data.open("w", encoding="utf-8") as file:
            for row in rows:
                print(json.dumps(row if "messages" in row else _as_turns(row)), file=file)
        options = [*_OPTIONS.split(), "--model", model, "--dataset", str(data), "--output_dir", folder]
        options += ["--per_device_train_batch_size", str(batch), "--max_steps", str(repeats + 1)]
        options += ["--gradient_accumulation_steps", str(accumulation)]
        if "messages" in rows[0]:  # as trl's defaults train a conversation: all of it, and in the given order
            options += (
                "--template chatml --loss_scale all --dataset_shuffle false --train_dataloader_shuffle false".split()
            )
        task = ["rlhf", "--rlhf_type", "dpo"] if "rejected" in rows[0] else ["sft"]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(
            [command, *task, *options], stdout=subprocess.PIPE, text=True, env=environment
        ) as process:
            times = [time.perf_counter() for line in process.stdout or () if "{'loss'" in line]
    if process.returncode or len(times) != repeats + 1:
        raise SystemExit(f"ms-swift logged {len(times)} steps, and exited with {process.returncode}.")
    return statistics.median(end - start for start, end in pairwise(times))
