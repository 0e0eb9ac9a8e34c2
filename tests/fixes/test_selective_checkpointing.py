"""Selective activation checkpointing does not run PyTorch's variable-length attention again."""

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from tests.flash_on_cpu import flash_on_cpu
from trl.models import enable_selective_activation_checkpointing


varlen = pytest.importorskip("torch.nn.attention.varlen")


@pytest.mark.parametrize("is_public", [False, True])
def test_each_layer_attends_once(is_public):
    def attention(module, *tensors, scaling, **kwargs):
        q, k, v = (item[0].transpose(0, 1) for item in tensors[:3])
        lengths = *[torch.tensor([0, len(q)]).int()] * 2, len(q), len(q)
        if is_public:
            return varlen.varlen_attn(q, k, v, *lengths, scale=scaling, window_size=(-1, 0), enable_gqa=True), None
        return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, True, False, scale=scaling)[0], None

    AttentionInterface.register("one_sequence", attention)
    model = AutoModelForCausalLM.from_pretrained("trl-internal-testing/tiny-LlamaForCausalLM-3.2", dtype=torch.float32)
    model, ids = model.train(), torch.tensor([[20, 21, 22]])
    model.set_attn_implementation("one_sequence")
    enable_selective_activation_checkpointing(model)
    model.activation_checkpointing_enable()
    with flash_on_cpu() as calls:
        model(ids, labels=ids).loss.backward()
    assert len(calls) == model.config.num_hidden_layers
