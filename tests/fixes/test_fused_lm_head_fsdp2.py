import copy

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

from trl.trainer.utils import add_fused_lm_head


def compare_gradients(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    plain = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=32, tie_word_embeddings=False, **sizes))
    sharded, input_ids = copy.deepcopy(plain), torch.randint(32, (2, 8))
    plain(input_ids, labels=input_ids).loss.backward()

    add_fused_lm_head(sharded)
    for module in (sharded.lm_head, sharded):  # the head is a unit of its own, as accelerate makes it
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    sharded(input_ids[rank, None], labels=input_ids[rank, None], fused_lm_head=True).loss.backward()
    torch.testing.assert_close(sharded.lm_head.weight.grad.full_tensor(), plain.lm_head.weight.grad)
    torch.distributed.destroy_process_group()


def test_the_heads_gradient_is_the_mean_over_ranks(tmp_path):
    torch.multiprocessing.spawn(compare_gradients, (tmp_path / "store",), nprocs=2)
