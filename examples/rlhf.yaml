# What the training commands of the examples share.
num_train_epochs: 1
per_device_train_batch_size: 8
logging_steps: 1
report_to: none
activation_checkpointing: false
