import pytest
import torch
from transformers import AutoModelForCausalLM

from trl.trainer.utils import add_fused_lm_head


peft = pytest.importorskip("peft")


@pytest.mark.parametrize("is_on", [True, False])
def test_the_fused_head_equals_the_logits(is_on):
    model = AutoModelForCausalLM.from_pretrained("trl-internal-testing/tiny-LlamaForCausalLM-3.2", dtype=torch.float32)
    model.config.tie_word_embeddings, model.lm_head.weight = True, model.model.embed_tokens.weight
    add_fused_lm_head(model)
    model = peft.get_peft_model(model, peft.LoraConfig(trainable_token_indices=[11, 12]))
    (rows,) = {weight for name, weight in model.named_parameters() if "trainable_tokens_delta" in name}
    rows.data += 1
    ids = torch.arange(10, 16)[None]
    with torch.enable_grad() if is_on else model.disable_adapter():
        expected = model(input_ids=ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
        actual = model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs
    torch.testing.assert_close(actual, expected)
    if is_on:
        gradients = [torch.autograd.grad(logps.sum(), rows) for logps in (actual, expected)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
