import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support.adapter_runs import adapter_folder, logits, new_lora, peft, saved, trainer_for
from tests.support.tiny_checkpoints import checkpoint
from trl.cli import main


pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name, kind", [("DPO", AutoModelForCausalLM), ("Reward", AutoModelForSequenceClassification)])
def test_merge(first_stage, tmp_path, name, kind, capsys):
    trainer = trainer_for(name, first_stage[0], new_lora())
    command = ["merge", "--model_name_or_path", saved(trainer), "--output_dir", str(tmp_path)]
    assert main(command) == 0 and not list(tmp_path.glob("adapter*"))
    torch.testing.assert_close(logits(kind.from_pretrained(tmp_path)), logits(trainer.model), atol=1e-4, rtol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template.endswith("{# of the first stage #}")
    assert main(command) == 1 and "is not empty" in capsys.readouterr().err


def test_merging_what_cannot_be_merged(tmp_path, capsys):
    virtual = adapter_folder(tmp_path / "a", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for folder, cause in ((checkpoint(), "holds no adapter"), (virtual, "holds virtual tokens")):
        assert main(["merge", "--model_name_or_path", folder, "--output_dir", str(tmp_path / "merged")]) == 1
        assert cause in capsys.readouterr().err


def test_a_half_precision_base_is_rounded_once_and_the_difference_is_of_what_was_written(tmp_path, capsys):
    AutoModelForCausalLM.from_pretrained(checkpoint(), dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    adapter = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    adapter.save_pretrained(tmp_path / "adapter")
    held = []
    hook = torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: held.append(
            sum(p.dtype == torch.float32 for p in module.parameters()) if hasattr(module, "lm_head") else 0
        )
    )
    with hook:
        assert main(["merge", "--model_name_or_path", f"{tmp_path}/adapter", "--output_dir", f"{tmp_path}/out"]) == 0
    assert max(held) == sum("lora_" in name for name, _ in adapter.named_parameters())

    ids = torch.linspace(0, base.config.vocab_size - 1, 12).long()[None]
    written = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    difference = (written(ids).logits - adapter(ids).logits).abs().max()
    assert f"in bfloat16, its logits differ from the adapter's by up to {difference:.2g}." in capsys.readouterr().out
    for name, weight in adapter.merge_and_unload().state_dict().items():
        assert ((written.state_dict()[name] - weight).abs() <= weight.abs() * 2**-7).all()  # one of its two neighbours


def test_an_update_below_the_spacing_of_bf16_is_kept(tmp_path, capsys):
    AutoModelForCausalLM.from_pretrained(checkpoint(hidden_size=256), dtype=torch.bfloat16).save_pretrained(
        tmp_path / "base"
    )

    def weights(model):
        return torch.cat([weight.flatten() for name, weight in model.state_dict().items() if "q_proj" in name])

    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    before = weights(base)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_alpha=0.004)
    adapter = peft.get_peft_model(base, config)
    adapter.save_pretrained(tmp_path / "adapter")
    update = weights(adapter.merge_and_unload()) - before

    def share(after):
        return float((after - before) @ update / (update @ update))

    for out in ("a", "b"):
        assert main(["merge", "--model_name_or_path", f"{tmp_path}/adapter", "--output_dir", str(tmp_path / out)]) == 0
    first, second = (
        weights(AutoModelForCausalLM.from_pretrained(tmp_path / out, dtype=torch.float32)) for out in "ab"
    )
    assert share((before + update).bfloat16().float()) < 0.3 and share(first) == pytest.approx(1, abs=0.05)
    assert first.equal(second) and f"kept {share(first):.0%} of the update" in capsys.readouterr().out
