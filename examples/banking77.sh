#!/usr/bin/env bash
# Teach a model the 77 intents of Banking77 (Casanueva and others, 2020; CC BY 4.0) from 10 examples of each.
# Run it in the repository's root. It fetches train.csv and test.csv, unless it is given their folder.
set -euo pipefail

MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
CONFIG=${CONFIG:-examples/banking77.yaml}
PROCESSES=${PROCESSES:-1}
STAGES=${STAGES-dpo} # of dpo, grpo, ppo and all_rows. Each goes on from SFT, and the last is merged.
DATA=${1:-out/banking77}

if (($# == 0)); then
  published=https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275/banking_data
  curl --fail --location --create-dirs --output "$DATA/#1.csv" "$published/{train,test}.csv"
fi

shared=(--config "$CONFIG")
if ((PROCESSES > 1)); then
  shared+=(--nproc_per_node "$PROCESSES")
else # trl would use every GPU that it sees, each with a batch of its own
  gpus=${CUDA_VISIBLE_DEVICES-0}
  export CUDA_VISIBLE_DEVICES=${gpus%%,*}
fi
training=("${shared[@]}" --max_tokens_per_pass auto)
short=(--generation_kwargs '{"max_new_tokens": 20}')
lora=(--use_peft --lora_target_modules all-linear --lora_r 32 --lora_alpha 64 --lora_dropout 0)
# 15 rows of each intent, of which 5 are held out. The later stages get 20 others.
first_rows=(--dataset_name "$DATA/train.csv" --stratify_by category --max_rows 1155 --test_split_size 385)
other_rows=(--dataset_name "$DATA/train.csv" --stratify_by category --skip_rows 1155 --max_rows 1540)

sft() {
  trl sft "${training[@]}" "${first_rows[@]}" --model_name_or_path "$MODEL" "${lora[@]}" \
    --learning_rate 1e-3 --warmup_steps 20 --num_train_epochs 4 --per_device_train_batch_size $((8 / PROCESSES)) \
    --predict_with_generate "${short[@]}" --eval_strategy epoch --output_dir out/sft
}

dpo() {
  trl generate "${shared[@]}" "${other_rows[@]}" --model_name_or_path out/sft --num_generations 4 \
    --generation_kwargs '{"max_new_tokens": 20, "temperature": 1.3}' --reward_funcs exact_match --keep pairs \
    --output_file out/pairs.jsonl
  trl dpo "${training[@]}" --dataset_name out/pairs.jsonl --dataset_columns '{}' --model_name_or_path out/sft \
    --loss_type sigmoid sft --learning_rate 5e-5 --warmup_steps 5 --num_train_epochs 1 \
    --per_device_train_batch_size $((16 / PROCESSES)) --output_dir out/dpo
}

grpo() {
  trl grpo "${training[@]}" "${other_rows[@]}" --model_name_or_path out/sft --reward_funcs exact_match \
    --num_generations 4 --temperature 1.3 --max_completion_length 20 --learning_rate 6e-5 --warmup_steps 5 \
    --num_train_epochs 1 --per_device_train_batch_size $((128 / PROCESSES)) --output_dir out/grpo
}

ppo() {
  trl ppo "${training[@]}" "${other_rows[@]}" --model_name_or_path out/sft --reward_funcs exact_match \
    --temperature 1 --response_length 20 --num_sample_generations 0 --num_ppo_epochs 1 --kl_coef 0.01 \
    --learning_rate 4e-5 --warmup_steps 3 --max_steps 24 --per_device_train_batch_size $((32 / PROCESSES)) --output_dir out/ppo
}

all_rows() {
  trl sft "${training[@]}" --dataset_name "$DATA/train.csv" --model_name_or_path out/sft --learning_rate 1e-3 \
    --warmup_steps 20 --num_train_epochs 1 --per_device_train_batch_size $((32 / PROCESSES)) --output_dir out/all_rows
}

score() { # a stage, on "held" or "test" rows, against SFT
  local flags=(--dataset_name "$DATA/test.csv")
  if [[ $2 == held ]]; then flags=("${first_rows[@]}"); fi
  if [[ $1 != sft ]]; then flags+=(--baseline "out/sft/$2"); fi
  trl evaluate "${shared[@]}" "${flags[@]}" --skip_loss "${short[@]}" --model_name_or_path "out/$1" --output_dir "out/$1/$2"
}

for stage in sft $STAGES; do
  "$stage"
  if [[ $stage != all_rows ]]; then score "$stage" held; fi # to choose settings by
  score "$stage" test
done
trl merge --model_name_or_path "out/$stage" --output_dir out/merged
