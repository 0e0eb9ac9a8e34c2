import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM

import trl


peft = pytest.importorskip("peft")

MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"
ROWS = {"SFT": {"text": "Hi"}, "DPO": {"prompt": "Hi", "chosen": " a", "rejected": " b"}}


@pytest.mark.parametrize("name", ROWS)
def test_a_loaded_adapter_must_be_trainable(tmp_path, name):
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), peft.LoraConfig()).save_pretrained(tmp_path)

    def train(**kwargs):
        model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL), tmp_path, **kwargs)
        args = getattr(trl, f"{name}Config")(tmp_path / "out", bf16=False, report_to="none", max_steps=1)
        return getattr(trl, f"{name}Trainer")(model, args=args, train_dataset=Dataset.from_list([ROWS[name]])).train()

    with pytest.raises(ValueError, match="is_trainable=True"):
        train()
    assert train(is_trainable=True).global_step == 1
