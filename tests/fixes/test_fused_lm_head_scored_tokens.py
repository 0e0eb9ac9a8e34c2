import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from trl.trainer.utils import add_fused_lm_head


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


def test_only_scored_positions_are_projected():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    add_fused_lm_head(model)
    input_ids = torch.arange(10, 110).view(2, 50)
    labels = input_ids.clone()
    labels[:, :47] = -100
    with torch.no_grad():
        with FlopCounterMode(display=False) as whole:
            model(input_ids, labels=labels, fused_lm_head=True)
        with FlopCounterMode(display=False) as backbone:
            model.model(input_ids, use_cache=False)
    assert whole.get_total_flops() - backbone.get_total_flops() == 6 * 2 * model.lm_head.weight.numel()


def test_a_batch_without_labels_gives_zero_gradients():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    add_fused_lm_head(model)
    model(torch.tensor([[10, 11]]), labels=torch.full((1, 2), -100), fused_lm_head=True).loss.backward()
    assert all(not parameter.grad.any() for parameter in model.parameters())
