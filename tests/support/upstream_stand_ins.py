"""
Write the tiny models and the datasets that trl's own tests name, as folders under `trl-internal-testing/`.

transformers and datasets take a folder of that name before they ask the Hub. A test of any other model fails on stock trl
too, and so is not reported.
"""

import runpy
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import datasets
import torch
import transformers
import yaml

from tests.support.tiny_checkpoints import checkpoint, load
from tests.support.tiny_families import template


TEXT_MODELS = {  # the architecture, and the chat template
    "Qwen2ForCausalLM-2.5": ("qwen2", "qwen2_5"),
    "Qwen2ForSequenceClassification-2.5": ("qwen2", "qwen2_5"),
    "Qwen3ForCausalLM": ("qwen3", "qwen3"),
    "Qwen3ForSequenceClassification": ("qwen3", "qwen3"),
    "LlamaForCausalLM-3.2": ("llama", "qwen2_5"),
    "LlamaForSequenceClassification-3.2": ("llama", "qwen2_5"),
}
VISION_MODELS = {"Qwen2VLForConditionalGeneration": "qwen2_vl", "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl"}
DATASETS = ["zen", "zen-image", "zen-multi-image", "toolcall", "harmony"]


def write_models(root):
    torch.manual_seed(0)
    for name, (model_type, template_name) in TEXT_MODELS.items():
        model, tokenizer = load(model_type, initializer_range=0.02)
        if "Classification" in name:
            model = transformers.AutoModelForSequenceClassification.from_pretrained(model.name_or_path, num_labels=1)
        tokenizer.chat_template = template(template_name)
        model.save_pretrained(root / f"tiny-{name}")
        tokenizer.save_pretrained(root / f"tiny-{name}")
    for name, model_type in VISION_MODELS.items():
        shutil.copytree(checkpoint(model_type), root / f"tiny-{name}")


def write_dataset(script, folder):
    """Run one of trl's scripts that make a dataset, and save what it would upload."""
    configs = []

    def save(splits, repo_id, config_name):
        for split, rows in splits.items():
            rows.to_parquet(folder / config_name / f"{split}.parquet")
        files = [{"split": split, "path": f"{config_name}/{split}.parquet"} for split in splits]
        configs.append({"config_name": config_name, "data_files": files})

    with patch.object(datasets.DatasetDict, "push_to_hub", save):
        runpy.run_path(str(script))["main"](0.1, True, folder.name)
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")


def main(clone, folder):
    root = folder / "trl-internal-testing"
    write_models(root)
    for name in DATASETS:
        write_dataset(clone / f"scripts/generate_{name.replace('-', '_')}_dataset.py", root / name)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    main(*map(Path, sys.argv[1:]))
