import math

import pytest
import torch
from datasets import Dataset, load_from_disk
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import trl
from trl import DPOConfig, DPOTrainer
from trl.trainer.dpo_trainer import DataCollatorForPreference


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


@pytest.fixture
def build(tmp_path):
    Dataset.from_list([{"prompt": "Say", "chosen": " a rather long answer", "rejected": " no"}]).save_to_disk(tmp_path)

    def build(collator=None, **kwargs):
        options = {"bf16": False, "use_cpu": True, "report_to": "none", "save_strategy": "no", "max_steps": 1}
        args = DPOConfig(tmp_path / "out", precompute_ref_log_probs=True, **options | kwargs)
        return DPOTrainer(MODEL, args=args, data_collator=collator, train_dataset=load_from_disk(tmp_path))

    return build


@pytest.mark.parametrize(
    "first, second",
    [
        ({}, {"ld_alpha": 0.0}),
        ({"max_length": None}, {"max_length": None, "ld_alpha": 0.0}),
        ({"truncation_mode": "keep_end"}, {"truncation_mode": "keep_end", "max_length": 8}),
    ],
)
def test_a_rerun_with_other_settings_starts_at_ln_2(build, first, second):
    build(**first)
    assert build(**second).train().training_loss == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"ld_alpha": 0.5},
        {"bf16": True},
        {"model_init_kwargs": {"rms_norm_eps": 0.1}},
        {"collator": type("Own", (DataCollatorForPreference,), {})(pad_token_id=0)},
    ],
)
def test_only_the_same_settings_reuse_the_cache(build, tmp_path, change):
    build(max_length=None)
    files = set(tmp_path.iterdir())
    build(max_length=None, learning_rate=0.1)
    assert set(tmp_path.iterdir()) == files
    build(max_length=None, **change)
    assert set(tmp_path.iterdir()) > files


@pytest.mark.parametrize("name, loss", [("DPO", math.log(2)), ("KTO", 0.5)])
@pytest.mark.parametrize("change", [{"rms_norm_eps": 0.5}, {"lora_alpha": 64}])
def test_the_same_weights_under_another_config(build, tmp_path, name, loss, change):
    def first_loss(lora_alpha=8, **config):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **config)
        model = get_peft_model(
            model, LoraConfig(task_type="CAUSAL_LM", lora_alpha=lora_alpha, init_lora_weights=False)
        )
        options = {"bf16": False, "use_cpu": True, "report_to": "none", "save_strategy": "no", "max_steps": 1}
        args = getattr(trl, f"{name}Config")(
            tmp_path / "out", precompute_ref_log_probs=True, max_length=None, **options
        )
        trainer = getattr(trl, f"{name}Trainer")(model, args=args, train_dataset=load_from_disk(tmp_path))
        return trainer.train().training_loss

    first_loss()
    assert first_loss(**change) == pytest.approx(loss, abs=1e-4)
