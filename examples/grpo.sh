#!/usr/bin/env bash
# GRPO on a file in GSM8K's layout, with a reward function from a file. Run it in the repository's root.
set -euo pipefail
gpus=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${gpus%%,*} # the batch sizes are for one device

trl grpo --config examples/rlhf.yaml --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --use_peft \
  --dataset_name examples/data/sums.jsonl --reward_funcs examples/sums.py:has_result \
  --max_steps 4 --max_completion_length 32 --max_tokens_per_pass auto --learning_rate 1e-4 --output_dir out/grpo
