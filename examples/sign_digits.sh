#!/usr/bin/env bash
# Teach a vision-language model the digits that hands sign (Mavi, 2020; Apache-2.0).
# Run it in the repository's root, with the folder Dataset/ of github.com/ardamavi/Sign-Language-Digits-Dataset.
set -euo pipefail

MODEL=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
CONFIG=${CONFIG:-examples/sign_digits.yaml}
OUT=${OUT:-out/digits}
# The first 400 photos of the draw are for testing. SFT gets the next ROWS, less 100 to choose settings by, and DPO 500 more.
TEST=${TEST:-400}
ROWS=${ROWS:-1162}
PHOTOS=${1:?Give the folder that has a folder of photos for each digit.}

photos=(--config "$CONFIG" --dataset_name "$PHOTOS")
short=(--generation_kwargs '{"max_new_tokens": 4}')

score() { # a stage, against a model or its scores
  trl evaluate "${photos[@]}" --max_rows "$TEST" --skip_loss "${short[@]}" \
    --model_name_or_path "$OUT/$1" --baseline "$2" --output_dir "$OUT/$1/test"
}

trl sft "${photos[@]}" --skip_rows "$TEST" --max_rows "$ROWS" --test_split_size $((TEST / 4)) --model_name_or_path "$MODEL" \
  --use_peft --lora_target_modules all-linear --lora_r 32 --lora_alpha 64 --lora_dropout 0 --learning_rate 6e-4 \
  --num_train_epochs "${EPOCHS:-5}" --predict_with_generate "${short[@]}" --output_dir "$OUT/sft"
score sft "$MODEL"
if [[ ${STAGES-dpo} == all_rows ]]; then
  trl sft "${photos[@]}" --skip_rows "$TEST" --model_name_or_path "$OUT/sft" --learning_rate 4e-4 --num_train_epochs 3 \
    --output_dir "$OUT/all_rows"
  score all_rows "$OUT/sft/test"
fi
if [[ ${STAGES-dpo} != dpo ]]; then exit; fi

trl generate "${photos[@]}" --skip_rows $((TEST + ROWS)) --max_rows $((TEST * 5 / 4)) --model_name_or_path "$OUT/sft" \
  --num_generations 8 --generation_kwargs '{"max_new_tokens": 4, "temperature": 1.5}' \
  --reward_funcs exact_match --keep pairs --chosen answer --output_file "$OUT/pairs.jsonl"
trl dpo --dataset_name "$OUT/pairs.jsonl" --model_name_or_path "$OUT/sft" --max_tokens_per_pass auto \
  --loss_type sigmoid sft --learning_rate 5e-5 --warmup_steps 5 --num_train_epochs 1 --report_to none --output_dir "$OUT/dpo"
score dpo "$OUT/sft/test"
trl merge --model_name_or_path "$OUT/dpo" --output_dir "$OUT/merged"
