import math

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

import trl


# The loss of a policy that equals its reference
@pytest.mark.parametrize("name, loss", [("DPO", math.log(2)), ("KTO", 0.5)])
def test_the_reference_is_the_model_as_it_was_passed(tmp_path, name, loss):
    model = AutoModelForCausalLM.from_pretrained("trl-internal-testing/tiny-LlamaForCausalLM-3.2", dtype=torch.float32)
    model.lm_head.weight.data *= 5
    dataset = Dataset.from_list([{"prompt": "It is", "chosen": " blue.", "rejected": " a bright green."}])
    args = getattr(trl, f"{name}Config")(tmp_path, bf16=False, report_to="none", max_steps=1, learning_rate=0.1)
    before = model.lm_head.weight.detach().clone()
    trainer = getattr(trl, f"{name}Trainer")(model, args=args, train_dataset=dataset)
    assert trainer.train().training_loss == pytest.approx(loss, abs=1e-4)
    assert trainer.ref_model.lm_head.weight.cpu().equal(before) and not model.lm_head.weight.cpu().equal(before)
