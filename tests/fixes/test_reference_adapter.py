import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

import trl
from trl.trainer.utils import use_adapter


peft = pytest.importorskip("peft")

ROW = {"prompt": "It is", "chosen": " blue.", "rejected": " green."}


@pytest.mark.parametrize("case", ["named", "embedding", "new PiSSA", "given PiSSA"])
@pytest.mark.parametrize("name", ["DPO", "KTO", "GRPO", "RLOO"])
def test_the_reference_is_the_model_as_it_came(tmp_path, name, case):
    model = AutoModelForCausalLM.from_pretrained("trl-internal-testing/tiny-LlamaForCausalLM-3.2", dtype=torch.float32)
    modules = ["embed_tokens" if case == "embedding" else "v_proj"]
    config = peft.LoraConfig(r=2, target_modules=modules, init_lora_weights="pissa" if "PiSSA" in case else False)
    if case != "new PiSSA":
        model, config = peft.get_peft_model(model, config, "sft" if case == "named" else "default"), None
        for key, param in model.named_parameters():
            param.data += 0.1 * ("lora_" in key)
    input_ids = torch.arange(10, 20)[None]
    expected = model(input_ids=input_ids).logits

    args = getattr(trl, f"{name}Config")(tmp_path, bf16=False, report_to="none", beta=0.1, use_cpu=True)
    rewards = {"reward_funcs": lambda completions, **_: [0.0] * len(completions)} if name in ("GRPO", "RLOO") else {}
    options = {"args": args, "train_dataset": Dataset.from_list([ROW] * 2), "peft_config": config}
    model = getattr(trl, f"{name}Trainer")(model, **options, **rewards).model
    with use_adapter(model, "ref" if "ref" in model.peft_config else None):
        torch.testing.assert_close(model(input_ids=input_ids).logits, expected, atol=1e-4, rtol=1e-4)
