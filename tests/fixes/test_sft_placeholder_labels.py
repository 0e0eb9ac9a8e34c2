import pytest
from PIL import Image
from transformers import AutoProcessor

from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling


PROMPT, ANSWER = [{"role": "user", "content": "?"}], [{"role": "assistant", "content": "A cat."}]


@pytest.mark.parametrize("row", [{"messages": PROMPT + ANSWER}, {"prompt": PROMPT, "completion": ANSWER}])
def test_all_but_the_placeholders_is_trained(row):
    processor = AutoProcessor.from_pretrained("trl-internal-testing/tiny-Qwen2VLForConditionalGeneration")
    batch = DataCollatorForVisionLanguageModeling(processor)([row | {"images": [Image.new("RGB", (112, 112))]}])
    is_placeholder = batch["input_ids"] == processor.tokenizer.convert_tokens_to_ids("<|image_pad|>")
    assert is_placeholder.sum() == 16
    assert batch["labels"].equal(batch["input_ids"].masked_fill(is_placeholder, -100))
