"""What each process runs: two SGD steps with our options on, and a checkpoint after each."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from datasets import Dataset

import trl.experimental.ppo  # noqa: F401 (the processes fork from one that has the imports)
from trl import DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer  # noqa: F401

from ..tiny_checkpoints import assistant, image, user
from ..trainers import build as build_trainer


def rows(has_images):
    """In order, one for each process in turn: the first step has an image on one process, the second on the other."""
    pictures = [image(), None, None, image(84, 56, 1)]
    return [
        {"prompt": user("Why" + "?" * index), "chosen": assistant("Yes" + "!" * index), "rejected": assistant("No.")}
        | ({"image": picture} if has_images else {})
        for index, picture in enumerate(pictures)
    ]


def spread(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def build(engine_options, task, model, output, has_images=False, qlora=False, lora=False, reward_model=None, **kwargs):
    options = {"output_dir": output, "max_steps": 2, "per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
    options |= {
        "optim": "sgd",
        "optim_args": "momentum=0.5",
        "learning_rate": 0.1,
        "max_grad_norm": 0,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    options |= {"train_sampling_strategy": "sequential", "prefix_sharing": True} | engine_options
    dataset, more = Dataset.from_list(rows(has_images)), {}
    if qlora:
        import bitsandbytes

        bitsandbytes.nn.modules.has_avx512bf16 = lambda: False  # there it repacks for inference, and stops learning
        quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
        options["model_init_kwargs"] = {"quantization_config": quantization, "device_map": {"": "cpu"}}
    if qlora or lora:
        more["peft_config"] = peft.LoraConfig(
            target_modules=["q_proj", "v_proj"], modules_to_save=list(kwargs.pop("modules_to_save", ())) or None
        )
    if task == "ppo":
        options |= {"num_ppo_epochs": 2, "stop_token": "eos", "gradient_accumulation_steps": 2, "learning_rate": 0.01}
        more |= {"reward_funcs": spread, "reward_model": None if has_images else reward_model}
    elif task == "grpo":
        options |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "beta": 0.1}
        more["reward_funcs"] = spread
    else:
        options["check_dataset_labels"] = True
    if task in ("sft", "dpo"):
        options |= {"predict_with_generate": True, "generation_kwargs": {"max_new_tokens": 3}}
    if task in ("sft", "kto"):
        dataset = dataset.rename_column("chosen", "completion").remove_columns("rejected")
    if task == "kto":
        options |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
        dataset = dataset.add_column("label", [True, False, False, True])
    return build_trainer(task, dataset, model, eval_dataset=dataset.take(3), **more, **options | kwargs)


def train(engine_options, output, resume=None, evaluate_first=False, **kwargs):
    trainer = build(engine_options, output=output, **kwargs)
    before = trainer.evaluate() if evaluate_first else None
    trainer.train(resume_from_checkpoint=resume)
    metrics = trainer.evaluate()
    trainer.save_model(output)
    files = sorted(Path(output).glob("generations/*.jsonl"))[-1:]
    predictions = [json.loads(line)["prediction"] for path in files for line in path.read_text().splitlines()]
    findings = [finding.code for finding in trainer.run_findings]
    return {
        "findings": findings,
        "log": trainer.state.log_history,
        "metrics": metrics,
        "before": before,
        "predictions": predictions,
    }


def generate_badly(engine_options, **kwargs):
    """Return the error of predicting before the model is sharded, and that of a `generate` that fails."""

    def fail(*args, **kwargs):
        raise RuntimeError("out of luck")

    trainer = build(engine_options, "sft", **kwargs)
    with pytest.raises(ValueError) as refusal:
        trainer.predict(Dataset.from_list([{"prompt": "Why?"}]))
    trainer.train()
    trainer.model.generate = fail
    with pytest.raises(RuntimeError) as failure:
        trainer.evaluate()
    return str(refusal.value), str(failure.value)
