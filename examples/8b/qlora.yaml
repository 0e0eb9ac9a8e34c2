# banking77.sh for an 8B model on one GPU of 24 GB. It has run with a tiny model on a CPU, and never on a GPU.
dataset_columns: {question: text, answer: category}
system_prompt: Name the intent of the bank's customer.
per_device_eval_batch_size: 32
logging_steps: 10
save_total_limit: 1
report_to: none
dtype: bfloat16
load_in_4bit: true
