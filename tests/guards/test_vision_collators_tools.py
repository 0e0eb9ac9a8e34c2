from importlib.resources import files

import pytest
from datasets import Dataset
from PIL import Image
from transformers import AutoProcessor

import trl


MODEL = "trl-internal-testing/tiny-Qwen2VLForConditionalGeneration"
ANSWER = [{"role": "assistant", "content": "Yes."}]
ANSWERS = {
    "SFT": {"completion": ANSWER},
    "DPO": {"chosen": ANSWER, "rejected": ANSWER},
    "KTO": {"completion": ANSWER, "label": True},
}


@pytest.mark.parametrize("name", ANSWERS)
def test_the_prompt_lists_the_tools(tmp_path, name):
    processor = AutoProcessor.from_pretrained(MODEL)
    processor.chat_template = (files("trl") / "chat_templates" / "qwen3_vl.jinja").read_text(encoding="utf-8")
    row = {"prompt": [{"role": "user", "content": "?"}], "images": [Image.new("RGB", (56, 56))], **ANSWERS[name]}
    dataset = Dataset.from_list([row | {"tools": '[{"type": "function", "function": {"name": "zoom"}}]'}] * 2)
    args = getattr(trl, f"{name}Config")(tmp_path, bf16=False, report_to="none")
    trainer = getattr(trl, f"{name}Trainer")(MODEL, args=args, train_dataset=dataset, processing_class=processor)
    batch = next(iter(trainer.get_train_dataloader()))
    ids = next(value for key, value in batch.items() if key in ("input_ids", "completion_input_ids"))
    assert all('{"name": "zoom"}' in text for text in processor.batch_decode(ids))
