from importlib.resources import files

import pytest
from datasets import Dataset
from transformers import AutoTokenizer

import trl


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"
CALL = {"type": "function", "function": {"name": "dim", "arguments": '{"level":3}'}}
PROMPT, ANSWER = [{"role": "user", "content": "?"}], [{"role": "assistant", "content": "", "tool_calls": [CALL]}]


# Qwen3's template writes a string as it is, so there the compact spelling stays
@pytest.mark.parametrize("template, expected", [("qwen2_5", '{"level": 3}'), ("qwen3", '{"level":3}')])
@pytest.mark.parametrize(
    "name, column", [("SFT", "input_ids"), ("DPO", "chosen_ids"), ("Reward", "chosen_ids"), ("KTO", "completion_ids")]
)
def test_arguments_are_encoded_once(tmp_path, name, column, template, expected):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text(encoding="utf-8")
    row = {"prompt": PROMPT} | ({"completion": ANSWER} if name == "SFT" else {"chosen": ANSWER, "rejected": ANSWER})
    args = getattr(trl, f"{name}Config")(tmp_path, bf16=False, report_to="none")
    options = {"train_dataset": Dataset.from_list([row]), "processing_class": tokenizer}
    trainer = getattr(trl, f"{name}Trainer")(MODEL, args=args, **options)
    assert f'"arguments": {expected}' in tokenizer.decode(trainer.train_dataset[0][column])


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_arguments_in_a_prompt_are_encoded_once(tmp_path, name, is_named):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    template = (files("trl") / "chat_templates" / "qwen2_5.jinja").read_text(encoding="utf-8")
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": template} if is_named else template
    prompt = [*PROMPT, *ANSWER, {"role": "tool", "content": "ok"}]
    if is_named:
        text = trl.apply_chat_template({"prompt": prompt}, tokenizer, tools=[{"name": "dim"}])["prompt"]
    else:
        args = getattr(trl, f"{name}Config")(tmp_path, bf16=False, report_to="none")
        dataset = Dataset.from_list([{"prompt": PROMPT}])
        trainer = getattr(trl, f"{name}Trainer")(MODEL, lambda **_: [], args, dataset, processing_class=tokenizer)
        text = tokenizer.decode(trainer._tokenize_prompts([prompt])[0][0])
    assert '"arguments": {"level": 3}' in text
