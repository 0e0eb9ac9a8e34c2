import pytest

from tests.support.adapter_runs import logits, peft, saved, trainer_for
from tests.support.tiny_checkpoints import checkpoint


@pytest.fixture(scope="module")
def first_stage():
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    trainer = trainer_for("SFT", checkpoint(), config, learning_rate=0.1)
    trainer.processing_class.chat_template += "{# of the first stage #}"
    return saved(trainer), logits(trainer.model)
