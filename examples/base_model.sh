#!/usr/bin/env bash
# From a base model to one that chats and stops, with LoRA. Run it in the repository's root.
set -euo pipefail
gpus=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${gpus%%,*} # the batch sizes are for one device

trl sft --config examples/rlhf.yaml --model_name_or_path HuggingFaceTB/SmolLM2-135M --use_peft \
  --chat_template_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name examples/data/capitals_train.jsonl \
  --max_steps 30 --per_device_train_batch_size 4 --learning_rate 1e-3 --output_dir out/chat

trl merge --model_name_or_path out/chat --output_dir out/chat-merged

trl evaluate --model_name_or_path out/chat-merged --dataset_name examples/data/capitals_eval.jsonl \
  --generation_kwargs '{"max_new_tokens": 24}' --output_dir out/chat-scores
