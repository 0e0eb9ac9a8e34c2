import pytest
import torch
from datasets import Dataset

import trl
from tests.support.tiny_checkpoints import arguments, assistant, checkpoint, image, user
from trl.experimental import ppo


SYSTEM = [{"role": "system", "content": "Answer each question in a few plain words, and then stop."}]


def spread(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def dataset_for(name, has_images):
    rows = []
    for index in range(8):
        row = {"prompt": SYSTEM + user("Why" + "?" * (index % 4))}
        row |= {"images": [image(seed=index % 2)]} if has_images else {}
        if name in ("SFT", "KTO"):
            row["completion"] = assistant("Yes" + "!" * index)
        if name == "KTO":
            row["label"] = index % 3 == 0
        if name == "Reward":
            row |= {"chosen": assistant("Yes" + "!" * index), "rejected": assistant("No.")}
        rows.append(row)
    return Dataset.from_list(rows)


def train(name, prefix_sharing, has_images=False, lora=False, dataset=None, **kwargs):
    """Return the weights before and after, and the shapes that the first layer got while gradients were on."""
    options = {"max_steps": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "optim": "sgd"}
    options |= {"learning_rate": 0.02, "prefix_sharing": prefix_sharing, "gradient_checkpointing": True}
    more = {"train_dataset": dataset or dataset_for(name, has_images)}
    if name in ("GRPO", "RLOO"):
        options |= {"num_generations": 4, "max_completion_length": 5, "beta": 0.1}
        if has_images:
            options["generation_kwargs"] = {"suppress_tokens": list(range(256, 264))}
    if name == "PPO":
        options |= {"response_length": 5, "num_ppo_epochs": 2, "num_sample_generations": 0, "stop_token": "eos"}
    if name in ("GRPO", "RLOO", "PPO"):
        more["reward_funcs"] = spread
    if lora:
        more["peft_config"] = pytest.importorskip("peft").LoraConfig(target_modules=["q_proj", "v_proj"])
    module = ppo if name == "PPO" else trl
    args = getattr(module, f"{name}Config")(**arguments(**options | kwargs))
    torch.manual_seed(0)
    trainer = getattr(module, f"{name}Trainer")(
        model=checkpoint("qwen2_vl" if has_images else "llama"), args=args, **more
    )
    shapes = []

    def record(module, args):
        if torch.is_grad_enabled():
            shapes.append(args[0].shape[:2])

    for path, layer in trainer.model.named_modules():
        if path.endswith("layers.0.input_layernorm"):
            layer.register_forward_pre_hook(record)
    before = torch.cat([weight.flatten() for weight in trainer.model.parameters()])
    trainer.train()
    return before, torch.cat([weight.flatten() for weight in trainer.model.parameters()]), shapes


def saving(name, **kwargs):
    """Assert that the weights are the same, and return how many times fewer positions are computed."""
    (before, shared, packed), (_, default, padded) = (train(name, sharing, **kwargs) for sharing in (True, False))
    assert (shared - default).norm() < 0.01 * (default - before).norm()
    assert {rows for rows, _ in packed} == {1}
    return sum(shape.numel() for shape in padded) / sum(shape.numel() for shape in packed)
