#!/usr/bin/env bash
# Teach a model to answer briefly: SFT, a reward model, DPO and PPO, all with LoRA. Run it in the repository's root.
set -euo pipefail
gpus=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${gpus%%,*} # the batch sizes are for one device

trl sft --config examples/rlhf.yaml --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --use_peft \
  --dataset_name examples/data/chats.jsonl --learning_rate 1e-3 --output_dir out/sft

trl reward --config examples/rlhf.yaml --model_name_or_path out/sft --use_peft \
  --dataset_name examples/data/preferences.jsonl --test_split_size 0.25 --num_train_epochs 2 \
  --learning_rate 1e-3 --output_dir out/reward

trl dpo --config examples/rlhf.yaml --model_name_or_path out/sft --use_peft \
  --dataset_name examples/data/preferences.jsonl --test_split_size 0.25 --max_tokens_per_pass auto \
  --num_train_epochs 2 --learning_rate 1e-3 --output_dir out/dpo

trl ppo --config examples/rlhf.yaml --model_name_or_path out/dpo --reward_model_path out/reward \
  --dataset_name examples/data/prompts.jsonl --test_split_size 16 --eval_on_start \
  --max_steps 4 --num_ppo_epochs 2 --response_length 16 --num_sample_generations 0 \
  --learning_rate 2e-4 --output_dir out/ppo

trl evaluate --model_name_or_path out/ppo --baseline HuggingFaceTB/SmolLM2-135M-Instruct \
  --dataset_name examples/data/capitals_eval.jsonl --generation_kwargs '{"max_new_tokens": 24}' --output_dir out/scores
