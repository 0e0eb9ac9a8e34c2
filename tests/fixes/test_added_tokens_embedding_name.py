import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GPT2Config

import trl


peft = pytest.importorskip("peft")

MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


@pytest.mark.parametrize("name, kind", [("SFT", AutoModelForCausalLM), ("Reward", AutoModelForSequenceClassification)])
def test_a_new_token_is_trainable_in_gpt2(tmp_path, name, kind):
    source, tokenizer = AutoTokenizer.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    source.add_tokens(["<|new|>"])
    source.save_pretrained(tmp_path)
    config = GPT2Config(
        vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=1, num_labels=1, tie_word_embeddings=False
    )
    args = getattr(trl, f"{name}Config")(
        tmp_path / "out", bf16=False, report_to="none", chat_template_path=str(tmp_path)
    )
    dataset = Dataset.from_list([{"text": "Hi"} if name == "SFT" else {"chosen": "a", "rejected": "b"}])
    options = {"train_dataset": dataset, "processing_class": tokenizer, "peft_config": peft.LoraConfig()}
    model = getattr(trl, f"{name}Trainer")(kind.from_config(config), args=args, **options).model
    assert len(source) - 1 in model.get_input_embeddings().token_adapter.token_indices["default"]
