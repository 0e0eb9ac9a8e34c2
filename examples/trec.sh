#!/usr/bin/env bash
# Sort the questions of TREC (Li and Roth, 2002) by the six kinds of answer that they ask for. SFT sees 4 questions of each
# kind. DPO, GRPO and PPO each go on from it with 640 others, and learn only whether an answer of their own was right.
# Run it in the repository's root. It fetches NLTK's copy of train.txt and test.txt, unless it is given their folder.
set -euo pipefail
gpus=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${gpus%%,*} # the batch sizes are for one device

MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
DATA=${1:-out/trec/qc}
OUT=out/trec

mkdir -p $OUT
if (($# == 0)); then
  curl --fail --location --output $OUT/qc.zip https://raw.githubusercontent.com/nltk/nltk_data/gh-pages/packages/corpora/qc.zip
  unzip -o -d $OUT $OUT/qc.zip
fi
for part in train test; do # a line is "KIND:subkind question"
  { printf 'answer\tquestion\n'; iconv -f latin1 -t utf8 "$DATA/$part.txt" | sed $'s/:[a-z]* /\t/'; } >$OUT/$part.tsv
done

shared=(--system_prompt "Name the kind of answer that the question asks for.")
training=("${shared[@]}" --max_tokens_per_pass auto --report_to none --save_strategy no --logging_steps 5)
other_rows=(--dataset_name $OUT/train.tsv --skip_rows 1000 --max_rows 640 --model_name_or_path $OUT/sft)

score() {
  trl evaluate "${shared[@]}" --dataset_name $OUT/test.tsv --skip_loss --generation_kwargs '{"max_new_tokens": 6}' \
    --per_device_eval_batch_size 128 --model_name_or_path "$OUT/$1" --output_dir "$OUT/$1/test" "${@:2}"
}

trl sft "${training[@]}" --dataset_name $OUT/train.tsv --stratify_by answer --max_rows 24 --model_name_or_path "$MODEL" \
  --use_peft --lora_target_modules all-linear --lora_dropout 0 --learning_rate 1e-3 --num_train_epochs 8 --output_dir $OUT/sft
score sft

trl generate "${shared[@]}" "${other_rows[@]}" --num_generations 4 --generation_kwargs '{"max_new_tokens": 6}' \
  --per_device_eval_batch_size 128 --reward_funcs exact_match --keep pairs --output_file $OUT/pairs.jsonl
trl dpo "${training[@]}" --dataset_name $OUT/pairs.jsonl --model_name_or_path $OUT/sft --loss_type sigmoid sft \
  --learning_rate 3e-4 --num_train_epochs 1 --output_dir $OUT/dpo
score dpo --baseline $OUT/sft/test

trl grpo "${training[@]}" "${other_rows[@]}" --reward_funcs exact_match --num_generations 4 --max_completion_length 6 \
  --per_device_train_batch_size 64 --learning_rate 6e-5 --warmup_steps 5 --num_train_epochs 1 --output_dir $OUT/grpo
score grpo --baseline $OUT/sft/test

trl ppo "${training[@]}" "${other_rows[@]}" --reward_funcs exact_match --temperature 1 --response_length 6 --kl_coef 0.01 \
  --num_ppo_epochs 1 --per_device_train_batch_size 16 --learning_rate 3e-4 --max_steps 40 --output_dir $OUT/ppo
score ppo --baseline $OUT/sft/test
