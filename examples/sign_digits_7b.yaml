# sign_digits.sh for Qwen2.5-VL-7B on one GPU of 24 GB. It has run with a tiny model on a CPU, and never on a GPU.
#   MODEL=Qwen/Qwen2.5-VL-7B-Instruct CONFIG=examples/sign_digits_7b.yaml examples/sign_digits.sh Dataset
prompt_template: Which digit is signed?
answer_template: "{label}"
stratify_by: label
max_pixels: 200704 # 256 tokens at most
max_tokens_per_pass: auto
freeze_vision_tower: true
dtype: bfloat16
per_device_train_batch_size: 8
per_device_eval_batch_size: 32
warmup_steps: 10
logging_steps: 10
save_total_limit: 1
report_to: none
