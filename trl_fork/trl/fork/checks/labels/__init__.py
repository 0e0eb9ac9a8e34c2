"""Show and check the labels that `SFTTrainer` really trains on."""
