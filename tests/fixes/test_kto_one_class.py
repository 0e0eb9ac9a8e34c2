import pytest
from datasets import Dataset

from trl import KTOConfig, KTOTrainer


@pytest.mark.parametrize("label, missing", [(True, "undesirable"), (False, "desirable")])
def test_a_missing_class_is_named(tmp_path, caplog, label, missing):
    rows = Dataset.from_list([{"prompt": "Hi", "completion": " there", "label": label}] * 20)
    KTOTrainer(
        "trl-internal-testing/tiny-LlamaForCausalLM-3.2", args=KTOConfig(tmp_path, bf16=False), train_dataset=rows
    )
    assert f"has no {missing} example" in caplog.text and "desirable_weight" not in caplog.text
