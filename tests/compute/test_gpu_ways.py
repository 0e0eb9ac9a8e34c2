"""What sharing meets on a GPU, shown on a CPU: FlashAttention, late placement, selective checkpointing, compiling."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tests.support.flash_on_cpu import flash_on_cpu
from tests.support.shared_pairs import ROWS, assert_equals_plain_model, rows_of, trainer_for, tried
from tests.support.tiny_checkpoints import checkpoint, load
from tests.support.trainers import build, trained_weights


CPU = {"use_cpu": True}
BRANCHES = [row | {"prompt_ids": list(range(20, 80))} for row in rows_of([(1, 2, 3)] * 8)]


@pytest.mark.parametrize("rows", [ROWS, BRANCHES])
@pytest.mark.parametrize("model_type, config", [("llama", {}), ("mistral", {"sliding_window": 5})])
def test_flash_attention(model_type, config, rows):
    plain, tokenizer = load(model_type, **config)
    options = {"processing_class": tokenizer, "loss_type": "sft", **CPU}
    with flash_on_cpu() as calls:
        trainer = tried(trainer_for(rows, checkpoint(model_type, **config), **options))
        calls.clear()
        assert_equals_plain_model(trainer, plain, rows)
    sequences = [row["prompt_ids"] + row[key] for row in rows for key in ("chosen_ids", "rejected_ids")]
    distinct = len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})
    assert 0 < max(calls) <= 4 * distinct


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    "fault, cause", [({"from_the_end": False}, "hidden states"), ({"gradient_factor": 1.05}, "gradients")]
)
def test_a_kernel_that_is_wrong_is_refused(fault, cause, bf16):
    trainer = trainer_for(bf16=bf16, **CPU)
    with flash_on_cpu(**fault), pytest.raises(ValueError, match=f"would not be exact.*{cause} differ"):
        trainer.train()
    with flash_on_cpu():
        assert trainer.train().global_step == 2


@pytest.mark.parametrize("name", ["dpo", "kto", "grpo", "rloo", "ppo"])
def test_no_model_runs_before_it_is_placed(name):
    is_placed = []

    def attention(*args, **kwargs):
        assert is_placed, "this attention has no kernel for the CPU"
        return sdpa_attention_forward(*args, **kwargs)

    AttentionInterface.register("placed", attention)
    AttentionMaskInterface.register("placed", sdpa_mask)
    row = {"prompt": "Why?"} | {"dpo": {"chosen": " a", "rejected": " b"}}.get(name, {})
    row |= {"completion": " a", "label": True} if name == "kto" else {}
    model = AutoModelForCausalLM.from_pretrained(checkpoint(), attn_implementation="placed")
    options = {"beta": 0.1} if name != "ppo" else {}
    trainer = build(name, [row] * 4, model, processing_class=load()[1], prefix_sharing=True, max_steps=1, **options)
    is_placed.append(True)
    assert trainer.train().global_step == 1


TEXTS = [{"prompt": "Once upon a time, " * 4, "completion": f"{number} " * (1 + number % 3)} for number in range(16)]
SGD = {"optim": "sgd", "learning_rate": 0.1, **CPU}


def test_selective_checkpointing():
    options = {"gradient_checkpointing_kwargs": {"selective": True}, "prefix_sharing": True, "max_steps": 1, **SGD}
    expected = trained_weights(build("sft", TEXTS, max_steps=1, **SGD))
    torch.testing.assert_close(trained_weights(build("sft", TEXTS, **options)), expected)
    options |= {"gradient_checkpointing_kwargs": {"selective": True}, "per_device_train_batch_size": 2}
    with flash_on_cpu() as calls:
        trainer = tried(build("sft", TEXTS, **options))
        calls.clear()
        trainer.train()
    assert len(calls) == trainer.model.config.num_hidden_layers


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiling_settles(checkpointing):
    """Neither more layers nor more batches of other shapes make more graphs."""

    def run(steps, layers, **options):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        options |= {"max_steps": steps, "per_device_train_batch_size": 2, "gradient_checkpointing": checkpointing}
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            weights = trained_weights(build("sft", TEXTS, checkpoint(num_hidden_layers=layers), **options, **SGD))
        return weights, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    compiled = {"torch_compile_backend": "aot_eager", "prefix_sharing": True}
    weights, graphs = run(8, 10, **compiled)
    torch.testing.assert_close(weights, run(8, 10)[0], atol=1e-4, rtol=1e-3)
    assert 0 < graphs == run(4, 2, **compiled)[1]


def test_no_cuda_graph_holds_the_layout_of_one_batch():
    """Only a GPU captures graphs. There, the later batches have other shapes than the first."""
    options = {"max_steps": 4, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1, "tf32": False}
    backend = "inductor" if torch.cuda.is_available() else "aot_eager"
    compiled = {"torch_compile_backend": backend, "torch_compile_mode": "reduce-overhead", "max_tokens_per_pass": 200}
    trainer = build("sft", TEXTS, **options, **compiled)
    assert trainer.accelerator.state.dynamo_plugin.mode == "default"
    weights = trained_weights(trainer)
    torch.testing.assert_close(weights, trained_weights(build("sft", TEXTS, **options)), atol=2e-3, rtol=1e-2)
