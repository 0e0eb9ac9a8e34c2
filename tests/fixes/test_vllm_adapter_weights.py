import pytest
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

from trl.distributed import DistributedBackend
from trl.generation.vllm_generation import VLLMGeneration


peft = pytest.importorskip("peft")

MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


def load(is_tied):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model.config.tie_word_embeddings = is_tied
    weight = model.get_input_embeddings().weight
    model.lm_head.weight = weight if is_tied else torch.nn.Parameter(weight.detach().flip(0))
    return model


def assert_vllm_gets_the_policy(policy, plain, accelerator=None):
    """vLLM itself is not started. A plain model loads what it would be sent."""
    generation = object.__new__(VLLMGeneration)
    generation.model, generation.accelerator = policy, accelerator or Accelerator(cpu=True)
    generation._dist = DistributedBackend(generation.accelerator)
    sent = list(generation._iter_named_params())
    assert sorted(name for name, _ in sent) == sorted(dict(plain.named_parameters()))
    plain.load_state_dict(dict(sent), strict=False)
    ids = torch.arange(1, 13)[None]
    torch.testing.assert_close(plain(ids).logits, policy.eval()(input_ids=ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["default", "sft"])
@pytest.mark.parametrize(
    "is_tied, options",
    [
        (False, {}),
        (False, {"use_dora": True}),
        (True, {"trainable_token_indices": [2, 5]}),
        (False, {"trainable_token_indices": {"embed_tokens": [2, 5], "lm_head": [3]}}),
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_the_weights_that_are_sent_give_the_policys_logits(is_tied, options, name):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj"], **options)
    policy = peft.get_peft_model(load(is_tied), config, adapter_name=name)
    policy.add_adapter("ref" if name == "default" else "default", config)
    for weight in (weight for weight in policy.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    assert_vllm_gets_the_policy(policy, load(is_tied))
