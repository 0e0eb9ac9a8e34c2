"""The faster LoRA and norms give what PEFT's and transformers' own layers give."""

import copy

import peft
import pytest
import torch

from tests.support.tiny_checkpoints import load
from tests.support.trainers import build
from trl.fork.compute.layers import fast_layers
from trl.fork.compute.sharing.kernels import copies


IDS = torch.arange(20, 44).view(2, 12)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def adapted(model_type="llama", dtype=torch.float32, **options):
    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 10, "target_modules": "all-linear", "init_lora_weights": False} | options
    model = load(model_type, head_dim=8)[0]
    for name, weight in model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("norm" in name)
    return peft.get_peft_model(model.to(DEVICE, dtype), peft.LoraConfig(**options))


def outcome(model, autocast=False):
    model.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        output = model(input_ids=IDS.to(DEVICE), labels=IDS.to(DEVICE))
    output.loss.backward()
    gradients = [weight.grad.flatten().float() for weight in model.parameters() if weight.grad is not None]
    return output.logits.detach().float(), torch.cat(gradients)


def changed(model):
    modules = (
        module for module in model.modules() if "forward" in vars(module) or ".fork." in type(module).__module__
    )
    return {type(module).__name__ for module in modules}


@pytest.mark.parametrize(
    "model_type, options, faster",
    [
        ("llama", {}, {"Linear", "LlamaRMSNorm"}),
        ("qwen3", {"use_rslora": True, "rank_pattern": {"v_proj": 2}}, {"Linear", "Qwen3RMSNorm"}),
        ("qwen2", {"bias": "all"}, {"Linear", "Qwen2RMSNorm"}),
        ("gemma2", {}, {"Linear"}),
        ("llama", {"use_dora": True}, {"LlamaRMSNorm"}),
        ("llama", {"lora_bias": True}, {"LlamaRMSNorm"}),
    ],
)
def test_outputs_and_gradients(model_type, options, faster):
    model = adapted(model_type, **options)
    expected = outcome(model)
    with fast_layers(model, fuses_norms=True):
        assert changed(model) == faster
        torch.testing.assert_close(outcome(model), expected, atol=2e-4, rtol=1e-3)
        with model.disable_adapter():
            disabled = model(input_ids=IDS.to(DEVICE)).logits
    assert not changed(model)
    with model.disable_adapter():
        torch.testing.assert_close(disabled, model(input_ids=IDS.to(DEVICE)).logits, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_the_error_is_no_larger_than_pefts(autocast):
    model = adapted(dtype=torch.bfloat16)
    exact, theirs = outcome(copy.deepcopy(model).float()), outcome(model, autocast)
    with fast_layers(model, fuses_norms=True):
        ours = outcome(model, autocast)
    for right, our, their in zip(exact, ours, theirs, strict=True):
        assert (our - right).norm() < 1.3 * (their - right).norm()


def test_dropout_drops():
    model = adapted(lora_dropout=0.5).train()
    with fast_layers(model, fuses_norms=False):
        assert not outcome(model)[0].allclose(outcome(model)[0])


def test_a_norm_of_another_kind_is_left_alone():
    plain = type(load()[0].model.norm)

    class ShiftedRMSNorm(plain):
        def forward(self, x):
            return plain.forward(self, x) + x

    with fast_layers(norm := ShiftedRMSNorm(8), fuses_norms=True):
        assert not changed(norm)


def test_a_trained_model_is_left_as_peft_made_it():
    trainer = build("sft", [{"text": "Hi"}], peft_config=peft.LoraConfig(), max_steps=1, max_tokens_per_pass=64)
    trainer.train()
    assert changed(trainer.model) <= {"PeftModel", "PeftModelForCausalLM", "LlamaForCausalLM"}


def test_the_gradients_of_many_copies_are_summed_in_float32():
    values = torch.ones(1, 8, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    copies(values, torch.zeros(1024, dtype=torch.long)).sum().backward()
    assert (values.grad == 1024).all()  # in bfloat16, 256 + 1 is 256
