import math

import pytest
import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny_checkpoints import EOS, arguments, checkpoint, load, logged, text_logp
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer


PAIRS = Dataset.from_list([{"prompt": "Say", "chosen": " yes", "rejected": " no"}])


@pytest.mark.parametrize("origin", ["edited", "never saved", "trained with mixed precision"])
def test_the_reference_is_the_model_as_it_was_passed(origin):
    model, tokenizer = load()
    if origin == "edited":
        model.lm_head.weight.data.mul_(1.5)
    elif origin == "never saved":
        config = AutoConfig.from_pretrained(checkpoint())
        config.name_or_path = ""
        model = AutoModelForCausalLM.from_config(config)
    else:
        args = SFTConfig(**arguments(learning_rate=1e-2, bf16=True))
        SFTTrainer(model, args=args, train_dataset=Dataset.from_dict({"text": ["Say yes"]})).train()
    initial = load()[0]
    initial.load_state_dict(model.state_dict())

    args = DPOConfig(**arguments(max_steps=3, learning_rate=1e-2, bf16=origin.endswith("precision")))
    trainer = DPOTrainer(model, args=args, train_dataset=PAIRS, processing_class=tokenizer)
    trainer.train()
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-3) and losses[-1] < 0.6
    assert torch.equal(trainer.ref_model.lm_head.weight.cpu(), initial.lm_head.weight)
    reference = logged(trainer, "logps/chosen")[-1] - logged(trainer, "rewards/chosen")[-1] / args.beta
    assert reference == pytest.approx(text_logp(initial, tokenizer, "Say", f" yes{EOS}"), rel=0.02)
