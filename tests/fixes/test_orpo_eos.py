import importlib

import pytest
from datasets import Dataset
from transformers import AutoTokenizer


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


@pytest.mark.parametrize("name", ["ORPO", "CPO"])
def test_an_answer_has_one_eos(tmp_path, name):
    module = importlib.import_module(f"trl.experimental.{name.lower()}")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content + eos_token + '\n' }}{% endfor %}"
    tokenizer.pad_token = eos = tokenizer.eos_token
    turns = {"prompt": ("user", "Lit?"), "chosen": ("assistant", "Yes"), "rejected": ("assistant", "No")}
    dataset = Dataset.from_list([{key: [{"role": role, "content": text}] for key, (role, text) in turns.items()}])
    args = getattr(module, f"{name}Config")(tmp_path, bf16=False, report_to="none", max_length=40)
    trainer = getattr(module, f"{name}Trainer")(MODEL, args=args, train_dataset=dataset, processing_class=tokenizer)
    assert tokenizer.decode(trainer.train_dataset[0]["chosen_input_ids"][1:]) == f"Lit?{eos}\nYes{eos}\n"
