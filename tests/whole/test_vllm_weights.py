"""vLLM is sent the policy for each kind of adapter that the fork makes."""

import peft
import pytest

from tests.support.tiny_checkpoints import checkpoint, load
from tests.support.trainers import build
from tests.support.vllm_weights import assert_vllm_gets_the_policy


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("first", [{"special_tokens": ["<new>"]}, {"init_lora_weights": "pissa"}])
def test_grpo_after_sft(first, is_tied, is_stacked):
    options = {"max_steps": 1, "learning_rate": 0.05, "use_cpu": True}
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=first.get("init_lora_weights", True))
    model, tokens = checkpoint(tie_word_embeddings=is_tied), first.get("special_tokens")
    sft = build("sft", [{"text": "It is <new>."}], model, peft_config=config, special_tokens=tokens, **options)
    sft.train()
    sft.save_model()
    second = peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"]) if is_stacked else None
    grpo = build("grpo", [{"prompt": "It"}] * 2, sft.args.output_dir, peft_config=second, beta=0.1, **options)
    grpo.train()
    plain = load(tie_word_embeddings=is_tied)[0]
    plain.resize_token_embeddings(grpo.model.config.vocab_size)
    assert_vllm_gets_the_policy(grpo.model, plain)
