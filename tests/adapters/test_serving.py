"""A server gets the model that was trained."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from tests.support.adapter_runs import logits, peft
from tests.support.tiny_checkpoints import assistant, checkpoint, image, load, logged, user
from tests.support.trainers import build, trained_weights
from trl.cli import main


ROWS = [{"text": f"Row {at}"} for at in range(4)]
PATTERNS = {"rank_pattern": {"v_proj": 8}, "alpha_pattern": {"layers.0.self_attn.q_proj": 40}}


def as_a_server_would(folder):
    """llama.cpp and SGLang add `lora_alpha / r` times the product to each layer."""
    model, config = load()[0], json.loads(Path(folder, "adapter_config.json").read_text())
    weights = safetensors.torch.load_file(Path(folder, "adapter_model.safetensors"))
    for name in (name for name in weights if ".lora_A." in name):
        layer = model.get_submodule(name.removeprefix("base_model.model.").partition(".lora_A")[0])
        layer.weight.data += config["lora_alpha"] / config["r"] * weights[name.replace("_A", "_B")] @ weights[name]
    return model


@pytest.mark.parametrize("options", [{"use_rslora": True}, PATTERNS, PATTERNS | {"use_rslora": True}])
def test_alpha_over_r_is_the_scale_and_training_goes_on(options, tmp_path):
    def trainer():
        saving = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1}
        return build(
            "sft", ROWS, peft_config=peft.LoraConfig(r=4, **options), learning_rate=0.02, max_steps=2, **saving
        )

    first = trainer()
    unbroken = trained_weights(first)
    first.save_model()
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        for model in (as_a_server_would(folder), build("sft", ROWS, str(folder)).model):
            torch.testing.assert_close(logits(model), logits(first.model), atol=1e-4, rtol=1e-4)
    assert trained_weights(trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-1")).equal(unbroken)


@pytest.mark.parametrize("lora_bias", [False, True])
def test_scales_that_cannot_be_folded_in_are_said(lora_bias, caplog):
    config = peft.LoraConfig(r=4, lora_bias=lora_bias, **PATTERNS)
    build("sft", ROWS, checkpoint(attention_bias=True), peft_config=config).save_model()
    assert ("a scale for each layer" in caplog.text) == lora_bias


def merged(base, tmp_path, config):
    trainer = build("sft", ROWS, str(base), peft_config=config, learning_rate=0.02, max_steps=2)
    trainer.train(), trainer.save_model()
    assert main(["merge", "--model_name_or_path", trainer.args.output_dir, "--output_dir", f"{tmp_path}/out"]) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits(model), logits(trainer.model), atol=1e-3, rtol=1e-3)
    return safetensors.torch.load_file(tmp_path / "out/model.safetensors")


def test_a_merge_carries_over_what_it_does_not_change(tmp_path):
    base, options = tmp_path / "base", {"layer_types": ("full_attention",) * 2, "head_dim": 8}
    AutoModelForCausalLM.from_pretrained(checkpoint("qwen3_5_text", **options)).save_pretrained(base)
    load()[1].save_pretrained(base)
    extra = {"mtp.fc.weight": torch.randn(4, 4)}
    safetensors.torch.save_file(safetensors.torch.load_file(base / "model.safetensors") | extra, base / "new")
    (base / "new").replace(base / "model.safetensors")
    (base / "tokenizer.model").write_bytes(b"pieces")
    assert merged(base, tmp_path, peft.LoraConfig(target_modules=["q_proj"]))["mtp.fc.weight"].equal(*extra.values())
    assert (tmp_path / "out/tokenizer.model").read_bytes() == b"pieces"


def test_an_embedding_and_a_head_that_are_trained_whole_stay_tied(tmp_path):
    config = peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"])
    weights = merged(checkpoint(tie_word_embeddings=True), tmp_path, config)
    assert "lm_head.weight" not in weights
    assert not weights["model.embed_tokens.weight"].equal(load(tie_word_embeddings=True)[0].lm_head.weight)


@pytest.mark.parametrize(
    "options, words",
    [({"r": 32}, "--max-lora-rank 32"), ({"target_modules": ["qkv"]}, "--enable-tower-connector-lora"), ({}, None)],
)
def test_what_vllm_would_leave_out_is_said(options, words, caplog):
    rows = [{"prompt": user("?"), "completion": assistant("So."), "images": [image()]}]
    config = peft.LoraConfig(**{"target_modules": ["q_proj"]} | options)
    build("sft", rows, checkpoint("qwen2_vl"), peft_config=config).save_model()
    assert words in caplog.text if words else "vLLM" not in caplog.text


def test_ppo_gives_callbacks_the_policy_and_logs_its_last_updates():
    models = []

    class Logger(TrainerCallback):
        def on_train_end(self, *args, model, **kwargs):
            models.append(model)

    trainer = build("ppo", [{"prompt": "Why?"}] * 4, callbacks=[Logger()], max_steps=3, logging_steps=2)
    trainer.train()
    assert models == [trainer.policy_model] and logged(trainer, "episode") == [8, 12]
