import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import trl
from tests.support.tiny_checkpoints import load
from tests.support.trainers import build


peft = pytest.importorskip("peft")

IDS = torch.arange(10, 22)[None]

PAIRS = [{"prompt": "It is", "chosen": " blue.", "rejected": " a bright green."}] * 2


def trainer_for(name, model, peft_config=None, **kwargs):
    rows = [{"text": "It is blue."}] if name == "SFT" else PAIRS
    return build(name, rows, model, peft_config=peft_config, **{"max_steps": 2, "learning_rate": 0.01} | kwargs)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS.to(model.device)).logits.cpu()


def saved(trainer):
    """Train and save. Return the folder, once plain transformers has loaded it as the trained model."""
    trainer.train()
    trainer.save_model()
    folder = trainer.args.output_dir
    if isinstance(trainer, trl.RewardTrainer):
        loaded = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    else:
        loaded = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(logits(loaded), logits(trainer.model), atol=1e-4, rtol=1e-4)
    return folder


def new_lora(**kwargs):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 8, "target_modules": ["v_proj", "up_proj"]} | kwargs)


def adapter_folder(folder, config):
    peft.get_peft_model(load()[0], config).save_pretrained(folder)
    return str(folder)
