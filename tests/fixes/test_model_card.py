from pathlib import Path

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl import RewardConfig, RewardTrainer, SFTConfig, SFTTrainer


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


@pytest.mark.parametrize("trainer, config", [(SFTTrainer, SFTConfig), (RewardTrainer, RewardConfig)])
def test_a_local_run_names_no_model_none(tmp_path, trainer, config):
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(MODEL).save_pretrained(tmp_path / "base")
    rows = Dataset.from_dict({"text": ["Hi"], "chosen": ["Hi there"], "rejected": ["Hi you"]})
    args = config(str(tmp_path / "out"), bf16=False, report_to="none")
    trainer(str(tmp_path / "base"), args, train_dataset=rows).create_model_card("mine")
    card = Path(args.output_dir, "README.md").read_text()
    assert 'model="path/to/this/folder"' in card and "None" not in card
