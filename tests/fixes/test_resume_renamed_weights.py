import torch
from datasets import Dataset
from transformers import AutoModelForImageTextToText

from trl import SFTConfig, SFTTrainer


MODEL = "trl-internal-testing/tiny-Qwen2VLForConditionalGeneration"


def train(folder, resume=None, **kwargs):
    options = {"bf16": False, "report_to": "none", "max_steps": 2, "save_steps": 1, "learning_rate": 0.1}
    dataset = Dataset.from_list([{"text": "The sky is blue."}])
    args = SFTConfig(folder, model_init_kwargs={"dtype": "float32"}, **options, **kwargs)
    trainer = SFTTrainer(MODEL, args=args, train_dataset=dataset, eval_dataset=dataset)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model.cpu().state_dict()


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    whole = train(tmp_path / "whole")
    torch.testing.assert_close(train(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-1")), whole)


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    weights = train(tmp_path, eval_strategy="steps", eval_steps=1, **best)
    first = AutoModelForImageTextToText.from_pretrained(tmp_path / "checkpoint-1", dtype=torch.float32)
    torch.testing.assert_close(weights, first.state_dict())
