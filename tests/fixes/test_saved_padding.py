import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import trl


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"
ROWS = Dataset.from_list([{"prompt": "Hi", "completion": " you", "chosen": " you", "rejected": " me"}])


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", "RLOO"])
def test_the_trainers_own_padding_is_not_saved(tmp_path, name):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="right")
    tokenizer.pad_token = None
    tokenizer.save_pretrained(tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(MODEL, pad_token_id=None).save_pretrained(tmp_path / "base")
    more = {"reward_funcs": lambda **kwargs: []} if name in ("GRPO", "RLOO") else {}
    args = getattr(trl, f"{name}Config")(str(tmp_path / "out"), bf16=False, report_to="none")
    trainer = getattr(trl, f"{name}Trainer")(str(tmp_path / "base"), args=args, train_dataset=ROWS, **more)
    trainer.save_model()

    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").get_input_embeddings().padding_idx is None
    saved = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (saved.padding_side, saved.truncation_side) == ("right", "right")
    assert trainer.model.config.pad_token_id == tokenizer.eos_token_id
    assert trainer.processing_class.padding_side == ("left" if more else "right")
