import torch
from accelerate import Accelerator

from trl.distributed import DistributedBackend
from trl.generation.vllm_generation import VLLMGeneration


def assert_vllm_gets_the_policy(policy, plain, accelerator=None):
    """vLLM itself is not started. A plain model loads what it would be sent."""
    generation = object.__new__(VLLMGeneration)
    generation.model, generation.accelerator = policy, accelerator or Accelerator(cpu=not torch.cuda.is_available())
    generation._dist = DistributedBackend(generation.accelerator)
    sent = list(generation._iter_named_params())
    assert sorted(name for name, _ in sent) == sorted(dict(plain.named_parameters()))
    plain.load_state_dict(dict(sent), strict=False)
    ids = torch.arange(1, 13)[None]
    torch.testing.assert_close(plain(ids).logits, policy.eval()(input_ids=ids).logits, atol=1e-4, rtol=1e-4)
