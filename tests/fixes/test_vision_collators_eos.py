import pytest
from PIL import Image
from transformers import AutoProcessor

from trl.trainer.dpo_trainer import DataCollatorForVisionPreference
from trl.trainer.kto_trainer import DataCollatorForVisionUnpairedPreference
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling


@pytest.mark.parametrize(
    "given, ending",
    [("", "<|im_end|>"), ("<|vision_end|>", "<|vision_end|><|im_end|>"), ("<|im_end|>\n", "<|im_end|>\n")],
)
@pytest.mark.parametrize(
    "collator, answers",
    [
        (DataCollatorForVisionLanguageModeling, ["completion"]),
        (DataCollatorForVisionPreference, ["chosen", "rejected"]),
        (DataCollatorForVisionUnpairedPreference, ["completion"]),
    ],
)
def test_a_completion_ends_in_one_eos(collator, answers, given, ending):
    processor = AutoProcessor.from_pretrained("trl-internal-testing/tiny-Qwen2VLForConditionalGeneration")
    row = {"prompt": "<|image_pad|>It is", "images": [Image.new("RGB", (56, 56))], "label": True}
    batch = collator(processor)([row | dict.fromkeys(answers, " red." + given)])
    ids = next(value for key, value in batch.items() if key in ("input_ids", "completion_input_ids"))
    assert {text.partition(" red.")[2] for text in processor.batch_decode(ids)} == {ending}
