import importlib
import json

import pytest
from datasets import Dataset
from transformers import AutoTokenizer


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}{{ message.content + eos_token + '\n' }}{% endfor %}"
)
pytestmark = pytest.mark.parametrize("name", ["ORPO", "CPO"])


def pair(question):
    turns = {"prompt": ("user", question), "chosen": ("assistant", "Yes"), "rejected": ("assistant", "No")}
    return {key: [{"role": role, "content": text}] for key, (role, text) in turns.items()}


def build(name, folder, rows):
    module, tokenizer = (
        importlib.import_module(f"trl.experimental.{name.lower()}"),
        AutoTokenizer.from_pretrained(MODEL),
    )
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    args = getattr(module, f"{name}Config")(folder, bf16=False, report_to="none", max_length=40)
    dataset = Dataset.from_list(rows)
    return getattr(module, f"{name}Trainer")(MODEL, args=args, train_dataset=dataset, processing_class=tokenizer)


def test_a_row_has_its_tools_and_one_eos(tmp_path, name):
    trainer = build(name, tmp_path, [pair("Lit?") | {"tools": json.dumps([{"function": {"name": "lamp"}}])}])
    tokenizer, eos = trainer.processing_class, trainer.processing_class.eos_token
    assert tokenizer.decode(trainer.train_dataset[0]["chosen_input_ids"][1:]) == f"[lamp]Lit?{eos}\nYes{eos}\n"


def test_a_dropped_row_is_named(tmp_path, caplog, name):
    assert len(build(name, tmp_path, [pair("Lit?"), pair("Is it lit? " * 20)]).train_dataset) == 1
    assert "1 of 2 rows of the train dataset fill `max_length=40` (rows [1])" in caplog.text
