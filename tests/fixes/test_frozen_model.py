import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback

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


@pytest.mark.parametrize("way", ["callback", "optimizer"])
def test_what_is_trained_may_come_from_elsewhere(tmp_path, way):
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    shift = torch.nn.Parameter(
        torch.zeros(model.config.hidden_size, device="cuda" if torch.cuda.is_available() else "cpu")
    )
    trained = model.model.norm.weight if way == "callback" else shift

    class Unfreeze(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            trained.requires_grad_(True)

    model.model.norm.register_forward_hook(lambda module, args, output: output + shift)
    before = trained.detach().cpu().clone()
    options = {"optimizers": (torch.optim.SGD([trained], lr=1.0), None), "callbacks": [Unfreeze] * (way == "callback")}
    args = trl.SFTConfig(tmp_path, bf16=False, report_to="none", max_steps=1)
    trl.SFTTrainer(model, args, train_dataset=Dataset.from_list([ROWS["SFT"]]), **options).train()
    assert not trained.cpu().equal(before)
