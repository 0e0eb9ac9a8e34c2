# What the training commands of the examples share. It suits a CPU: on a GPU, remove the last two lines.
num_train_epochs: 1
per_device_train_batch_size: 8
logging_steps: 1
report_to: none
bf16: false
activation_checkpointing: false
