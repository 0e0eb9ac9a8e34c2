#!/usr/bin/env bash
# Teach a model the 77 intents of Banking77 (Casanueva and others, 2020; CC BY 4.0) from 10 examples of each.
# Run it in the repository's root. It fetches train.csv and test.csv, unless it is given their folder.
set -euo pipefail

MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
CONFIG=${CONFIG:-examples/banking77.yaml}
PROCESSES=${PROCESSES:-1}
STAGES=${STAGES:-} # what follows SFT: any of dpo, grpo and ppo
DATA=${1:-out/banking77}

if (($# == 0)); then
  published=https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275/banking_data
  curl --fail --location --create-dirs --output "$DATA/#1.csv" "$published/{train,test}.csv"
fi

shared=(--config "$CONFIG")
if ((PROCESSES > 1)); then shared+=(--nproc_per_node "$PROCESSES"); fi
short=(--generation_kwargs '{"max_new_tokens": 20}')
# 15 rows of each intent, of which 5 are held out. The later stages get 15 others.
first_rows=(--dataset_name "$DATA/train.csv" --stratify_by category --max_rows 1155 --test_split_size 385)
other_rows=(--dataset_name "$DATA/train.csv" --stratify_by category --skip_rows 1155 --max_rows 1155)

sft() {
  trl sft "${shared[@]}" "${first_rows[@]}" --model_name_or_path "$MODEL" --prefix_sharing \
    --use_peft --lora_target_modules all-linear --lora_r 32 --lora_alpha 64 --lora_dropout 0 \
    --learning_rate 1e-3 --warmup_steps 10 --num_train_epochs 4 --per_device_train_batch_size $((16 / PROCESSES)) \
    --predict_with_generate "${short[@]}" --eval_steps 98 --output_dir out/sft
}

dpo() {
  trl generate "${shared[@]}" "${other_rows[@]}" --model_name_or_path out/sft --num_generations 4 \
    --generation_kwargs '{"max_new_tokens": 20, "temperature": 1.3}' --reward_funcs exact_match --keep pairs \
    --output_file out/pairs.jsonl
  trl dpo "${shared[@]}" --dataset_name out/pairs.jsonl --dataset_columns '{}' --model_name_or_path out/sft \
    --prefix_sharing --loss_type sigmoid sft --learning_rate 2e-4 --num_train_epochs 1 \
    --per_device_train_batch_size $((16 / PROCESSES)) --output_dir out/dpo
}

grpo() {
  trl grpo "${shared[@]}" "${other_rows[@]}" --model_name_or_path out/sft --prefix_sharing \
    --reward_funcs exact_match --num_generations 4 --temperature 1.3 --max_completion_length 20 \
    --learning_rate 2e-4 --num_train_epochs 1 --per_device_train_batch_size $((128 / PROCESSES)) --output_dir out/grpo
}

ppo() {
  trl ppo "${shared[@]}" "${other_rows[@]}" --model_name_or_path out/sft --prefix_sharing \
    --reward_funcs exact_match --temperature 1 --response_length 20 --num_sample_generations 0 --num_ppo_epochs 1 \
    --learning_rate 1e-4 --max_steps 16 --per_device_train_batch_size $((32 / PROCESSES)) --output_dir out/ppo
}

score() {
  trl evaluate "${shared[@]}" --dataset_name "$DATA/test.csv" --skip_loss "${short[@]}" \
    --model_name_or_path "out/$1" --output_dir "out/$1/test" "${@:2}"
}

sft
score sft
last=sft
for last in $STAGES; do
  "$last"
  score "$last" --baseline out/sft/test
done
trl merge --model_name_or_path "out/$last" --output_dir out/merged
