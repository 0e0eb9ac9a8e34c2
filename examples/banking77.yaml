# What every command of banking77.sh shares.
dataset_columns: {question: text, answer: category}
system_prompt: Name the intent of the bank's customer.
per_device_eval_batch_size: 128
logging_steps: 10
save_total_limit: 1
report_to: none
