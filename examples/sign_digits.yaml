# What every command of sign_digits.sh shares.
prompt_template: Which digit is signed?
answer_template: "{label}"
stratify_by: label
max_pixels: 65536 # the photos are 100 × 100
max_tokens_per_pass: auto
freeze_vision_tower: true
per_device_train_batch_size: 8
per_device_eval_batch_size: 64
warmup_steps: 10
logging_steps: 10
save_total_limit: 1
report_to: none
