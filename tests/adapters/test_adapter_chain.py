"""Each stage goes on from the adapter of the one before, and what it saves loads as the model that it trained."""

import json
import math
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from tests.support.adapter_runs import IDS, PAIRS, adapter_folder, logits, new_lora, peft, saved, trainer_for
from tests.support.tiny_checkpoints import checkpoint, load, logged
from tests.support.trainers import build


FIRST_LOSS = {"DPO": math.log(2), "KTO": 0.5}


@pytest.mark.parametrize("config", [None, new_lora(), new_lora(use_rslora=True)], ids=["same", "new", "rsLoRA"])
@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward"])
def test_a_stage_starts_from_the_adapter(first_stage, name, config):
    folder, expected = first_stage
    trainer = trainer_for(name, folder, config)
    assert trainer.processing_class.chat_template.endswith("{# of the first stage #}")
    hidden = trainer.model.get_base_model().model.eval()(IDS.to(trainer.model.device)).last_hidden_state
    torch.testing.assert_close(load()[0].lm_head(hidden.cpu()), expected, atol=1e-4, rtol=1e-4)
    before = logits(trainer.model)
    saved(trainer)
    assert not torch.allclose(logits(trainer.model), before, atol=1e-3)
    if name in FIRST_LOSS:
        assert logged(trainer, "loss")[0] == pytest.approx(FIRST_LOSS[name], abs=1e-4)


def test_a_stacked_lora_trains_as_a_new_one_on_the_merged_model(first_stage):
    options = {"optim": "sgd", "learning_rate": 0.5, "max_steps": 3}
    stacked = trainer_for("DPO", first_stage[0], new_lora(), **options)
    merged = peft.PeftModel.from_pretrained(load()[0], first_stage[0]).merge_and_unload()
    plain = trainer_for("DPO", merged, new_lora(), **options)
    own = dict(stacked.model.named_parameters())
    for key, weight in plain.model.named_parameters():
        if "lora_A" in key:
            weight.data.copy_(own[key][-2:])
    stacked.train(), plain.train()
    torch.testing.assert_close(logits(stacked.model), logits(plain.model), atol=1e-4, rtol=1e-4)


def test_a_stacked_lora_resumes(first_stage):
    whole = trainer_for("DPO", first_stage[0], new_lora(), save_strategy="steps", save_steps=1)
    whole.train()
    resumed = trainer_for("DPO", first_stage[0], new_lora())
    resumed.train(resume_from_checkpoint=f"{whole.args.output_dir}/checkpoint-1")
    torch.testing.assert_close(logits(resumed.model), logits(whole.model))


def as_served(folder):
    """The logits in a server that reads one alpha, and divides it by each tensor's own rank."""
    config, model = json.loads(Path(folder, "adapter_config.json").read_text()), load()[0]
    weights = peft.load_peft_weights(str(folder), device="cpu")
    for name, a in ((name, a) for name, a in weights.items() if "lora_A" in name):
        assert len(a) == config["r"]
        layer = model.get_submodule(name.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
        layer.weight.data += config["lora_alpha"] / len(a) * weights[name.replace("lora_A", "lora_B")] @ a
    return logits(model)


def test_a_stacks_checkpoints_can_be_served_and_gone_on_from(first_stage, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "load_best_model_at_end": True}
    stack = trainer_for("DPO", first_stage[0], new_lora(), eval_dataset=Dataset.from_list(PAIRS), **options)
    stack.train()
    torch.testing.assert_close(as_served(stack.state.best_model_checkpoint), logits(stack.model), atol=1e-4, rtol=1e-4)

    stack.model.save_pretrained(tmp_path, selected_adapters=["default"])  # with patterns, as an earlier release did
    later = trainer_for("SFT", str(tmp_path), processing_class=stack.processing_class)
    torch.testing.assert_close(as_served(saved(later)), logits(later.model), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options, advice",
    [
        (
            {"r": 16},
            "rank 20, which is past vLLM's default limit. To serve it there, start it with `--max-lora-rank 32`",
        ),
        ({"trainable_token_indices": [5]}, "vLLM and llama.cpp do not load"),
        ({"modules_to_save": ["lm_head"]}, "vLLM and llama.cpp do not load"),
        ({}, None),
    ],
)
def test_saving_says_what_a_server_would_refuse(first_stage, options, advice, caplog):
    trainer_for("SFT", first_stage[0], new_lora(**options)).save_model()
    assert advice in caplog.text if advice else "vLLM" not in caplog.text


@pytest.mark.parametrize("config", [None, new_lora()])
def test_an_adapter_with_a_name(first_stage, config):
    model = peft.PeftModel.from_pretrained(load()[0], first_stage[0], "sft", is_trainable=True)
    trainer = trainer_for("DPO", model, config)
    saved(trainer)
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize(
    "options", [{"init_lora_weights": "pissa_niter_2"}, {"init_lora_weights": "olora", "use_rslora": True}]
)
def test_an_adapter_that_changes_the_base(options):
    trainer = trainer_for("DPO", checkpoint(), new_lora(**options))
    folder = saved(trainer)
    assert logged(trainer, "loss")[0] == pytest.approx(math.log(2), abs=1e-4)
    torch.testing.assert_close(
        logits(trainer_for("SFT", folder, new_lora()).model), logits(trainer.model), atol=1e-4, rtol=1e-4
    )


def test_what_cannot_be_stacked_is_refused(first_stage):
    with pytest.raises(ValueError, match="only two plain LoRAs.*trl merge"):
        trainer_for("DPO", first_stage[0], new_lora(use_dora=True))


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"target_modules": ["v_proj", "k_proj"]}, "does not fit LlamaForCausalLM"),
        ({"task_type": "SEQ_CLS"}, "adapter of a reward model"),
        ({"base_model_name_or_path": "no/such/folder"}, "which is not found"),
    ],
)
def test_an_adapter_folder_that_cannot_be_trained_on(change, cause, tmp_path):
    path = tmp_path / "adapter_config.json"
    adapter_folder(tmp_path, new_lora())
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        trainer_for("SFT", str(tmp_path))


def test_an_adapter_folder_without_peft(first_stage, monkeypatch):
    monkeypatch.setattr("trl.fork.adapters.loading.is_peft_available", lambda: False)
    with pytest.raises(ImportError, match="pip install peft"):
        trainer_for("SFT", first_stage[0])


def test_a_lora_on_embeddings_is_not_stacked(tmp_path):
    with pytest.raises(ValueError, match="embed_tokens` cannot be stacked"):
        trainer_for("SFT", adapter_folder(tmp_path, new_lora(target_modules=["embed_tokens"])), new_lora())


def test_a_stacked_lora_hooks_each_weight_once():
    earlier = trainer_for("SFT", checkpoint(), new_lora())
    earlier.save_model()
    trainer = trainer_for("SFT", earlier.args.output_dir, new_lora(), max_steps=3, torch_compile_backend="eager")
    trainer.train()
    assert max(len(weight._backward_hooks or ()) for weight in trainer.model.parameters()) == 1


def test_a_dora_loads_as_it_was_trained():
    trainer = build(
        "sft", [{"text": "Hi"}], peft_config=peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True), learning_rate=0.1
    )
    trainer.train(), trainer.save_model()
    for kind in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        loaded = kind.from_pretrained(trainer.args.output_dir)
        torch.testing.assert_close(logits(loaded), logits(trainer.model), atol=1e-4, rtol=1e-4)
