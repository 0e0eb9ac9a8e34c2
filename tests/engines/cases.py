"""What each process runs: two SGD steps with our options on, and a checkpoint after each."""

import json
import os
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch
import transformers
from datasets import Dataset

import trl.experimental.ppo  # noqa: F401 (the processes fork from one that has the imports)
from tests.support.small_device import small_device
from tests.support.tiny_checkpoints import assistant, image, user
from tests.support.trainers import build as build_trainer
from tests.support.vllm_weights import assert_vllm_gets_the_policy
from trl import DPOTrainer, GRPOTrainer, KTOTrainer, RewardTrainer, SFTTrainer  # noqa: F401


def rows(has_images, pictured):
    """In order, one for each process in turn: the first step has an image on one process, the second on the other."""
    pictures = [image(56 + 28 * (index > 0), 56, min(index, 1)) if index in pictured else None for index in range(4)]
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
    dataset, more = Dataset.from_list(rows(has_images, kwargs.pop("pictured", (0, 3)))), {}
    if qlora:
        import bitsandbytes

        bitsandbytes.nn.modules.has_avx512bf16 = lambda: False  # a frozen model is too narrow to be repacked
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


def train(engine_options, output, resume=None, evaluate_first=False, positions=None, **kwargs):
    """With `positions`, the second process runs out of memory above that many."""
    trainer = build(engine_options, output=output, **kwargs)
    before = trainer.evaluate() if evaluate_first else None
    with small_device(positions, "gradients") if positions and os.environ["RANK"] == "1" else nullcontext():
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


class ListedExperts(torch.nn.Module):
    """A mixture of experts as transformers 4 has them. Only long batches are routed to the second."""

    def __init__(self, size):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(size, size) for _ in range(2))

    def forward(self, states):
        return self.experts[states.size(1) > 10](states)


def train_experts(engine_options, model, output):
    """Return the second expert's update, from a step in which only the first micro-batch is routed to it."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(model)
    block = model.model.layers[0].mlp = ListedExperts(model.config.hidden_size)
    before = block.experts[1].weight.detach().clone()
    rows = [{"input_ids": list(range(20, 20 + length))} for length in (20, 20, 5, 5)]
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 1, "optim": "sgd"}
    options |= {"learning_rate": 0.1, "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    options |= {"ddp_find_unused_parameters": True, "gradient_checkpointing": False}
    build_trainer("sft", rows, model, output_dir=output, **options | engine_options).train()
    return block.experts[1].weight.detach() - before


def send_to_vllm(engine_options, **kwargs):
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[2, 5])
    trainer = build(engine_options, "sft", peft_config=config, **kwargs)
    trainer.train()
    plain = transformers.AutoModelForCausalLM.from_pretrained(kwargs["model"])
    assert_vllm_gets_the_policy(trainer.model, plain, trainer.accelerator)


def with_old_deepspeed(engine_options, **kwargs):
    import deepspeed

    deepspeed.__version__ = "0.18.6"
    build(engine_options, "sft", **kwargs)


def largest_gradient(engine_options, **kwargs):
    """Return the most elements of whole gradients that FSDP holds when a pass begins."""
    trainer, sizes = build(engine_options, "sft", **kwargs), []

    def note(layer, args):
        held = [item.unsharded_accumulated_grad for item in layer._get_fsdp_state()._fsdp_param_group.fsdp_params]
        held += [item._unsharded_param.grad for item in layer._get_fsdp_state()._fsdp_param_group.fsdp_params]
        sizes.append(sum(gradient.numel() for gradient in held if gradient is not None))

    trainer.model.model.layers[0].register_forward_hook(lambda layer, args, output: note(layer, args))
    trainer.train()
    return sizes
