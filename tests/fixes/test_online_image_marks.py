import pytest
from datasets import Dataset
from PIL import Image
from transformers import AutoProcessor

import trl


MODEL = "trl-internal-testing/tiny-Qwen2VLForConditionalGeneration"


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_the_image_marks_lie_on_the_image_tokens(tmp_path, name):
    processor = AutoProcessor.from_pretrained(MODEL, padding_side="right")
    rows = [
        {"prompt": [{"role": "user", "content": question}], "image": Image.new("RGB", (56, 56))}
        for question in ("What?", "What is in this picture, and why?")
    ]
    options = {"num_generations": 2, "max_completion_length": 1, "per_device_train_batch_size": 4}
    args = getattr(trl, f"{name}Config")(tmp_path, bf16=False, report_to="none", pad_to_multiple_of=None, **options)
    args.generation_kwargs = {"suppress_tokens": [processor.image_token_id]}
    trainer = getattr(trl, f"{name}Trainer")(
        MODEL, lambda prompts, **_: [0.0] * len(prompts), args, Dataset.from_list(rows), processing_class=processor
    )
    batch = trainer._generate_and_score_completions([rows[0], rows[0], rows[1], rows[1]])
    if "mm_token_type_ids" not in batch:
        pytest.skip("this version of transformers has no image marks")
    marks = batch["mm_token_type_ids"][:, : batch["prompt_ids"].size(1)]
    assert marks.bool().equal(batch["prompt_ids"] == processor.image_token_id)
