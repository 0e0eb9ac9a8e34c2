# trl sft --config examples/mixture.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: examples/data/dialogues.jsonl
  - path: examples/data/sums.jsonl
  - path: examples/data/capitals_train.jsonl
    max_rows: 12
test_split_size: 0.25
use_peft: true
num_train_epochs: 1
output_dir: out/mixture
report_to: none
