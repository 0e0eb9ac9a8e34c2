import importlib

import pytest
from datasets import Dataset
from transformers import AutoTokenizer


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


@pytest.mark.parametrize("name", ["ORPO", "CPO"])
def test_a_dropped_row_is_named(tmp_path, caplog, name):
    module = importlib.import_module(f"trl.experimental.{name.lower()}")
    rows = [{"prompt": prompt, "chosen": " Yes", "rejected": " No"} for prompt in ("Lit?", "Is it lit?" * 20)]
    args = getattr(module, f"{name}Config")(tmp_path, bf16=False, report_to="none", max_length=40)
    trainer = getattr(module, f"{name}Trainer")(
        MODEL, args=args, train_dataset=Dataset.from_list(rows), processing_class=AutoTokenizer.from_pretrained(MODEL)
    )
    assert len(trainer.train_dataset) == 1
    assert "1 of 2 rows of the train dataset fill `max_length=40` (rows [1])" in caplog.text
