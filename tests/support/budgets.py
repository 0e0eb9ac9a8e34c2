import pytest
import torch

from tests.support.shared_runs import dataset_for, spread
from tests.support.tiny_checkpoints import checkpoint
from tests.support.trainers import build, trained_weights


NAMES = ["SFT", "DPO", "Reward", "KTO", "GRPO", "RLOO"]


def trainer_for(name, rows=None, model=None, has_images=False, lora=False, **options):
    defaults = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "optim": "sgd"}
    defaults |= {"learning_rate": 0.02, "gradient_checkpointing": False, "pad_to_multiple_of": None}
    if name in ("GRPO", "RLOO"):
        defaults |= {"num_generations": 3, "max_completion_length": 5, "beta": 0.1, "reward_funcs": spread}
        defaults |= {"generation_kwargs": {"suppress_tokens": list(range(256, 264))}} if has_images else {}
    if lora:
        defaults["peft_config"] = pytest.importorskip("peft").LoraConfig(target_modules=["q_proj", "v_proj"])
    torch.manual_seed(0)
    rows = rows or dataset_for("Reward" if name == "DPO" else name, has_images)
    return build(name, rows, model or checkpoint("qwen2_vl" if has_images else "llama"), **defaults | options)


def watch(trainer):
    """Return a list that gets the number of positions of each pass with gradients."""
    sizes = []
    (layer,) = (item for path, item in trainer.model.named_modules() if path.endswith("layers.0.input_layernorm"))
    layer.register_forward_pre_hook(
        lambda module, args: sizes.append(args[0].shape[:2].numel()) if torch.is_grad_enabled() else None
    )
    return sizes


def compare(name, *args, budget=150, **options):
    """Assert that training is the same as without a budget, and return the sizes of the passes."""
    default = trainer_for(name, *args, **options)
    before = torch.cat([weight.flatten().cpu() for weight in default.model.parameters() if weight.requires_grad])
    expected = trained_weights(default)
    trainer = trainer_for(name, *args, max_tokens_per_pass=budget, **options)
    sizes = watch(trainer)
    assert (trained_weights(trainer) - expected).norm() < 0.01 * (expected - before).norm()
    assert_same_logs(trainer, default)
    return sizes


def assert_same_logs(trainer, default):
    for ours, theirs in zip(trainer.state.log_history, default.state.log_history, strict=True):
        # Whether one of two equal models ranks a pair rightly is a matter of rounding
        keys = [key for key in theirs if not any(word in key for word in ("time", "second", "rewards/accuracies"))]
        assert {key: ours[key] for key in keys} == pytest.approx(
            {key: theirs[key] for key in keys}, abs=2e-3, rel=2e-3
        )
