import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.adapters import test_adapter_chain
from tests.adapters.test_adapter_chain import adapter_folder, logits, new_lora, peft, saved, trainer_for
from tests.tiny_checkpoints import checkpoint
from trl.cli import main


first_stage = test_adapter_chain.first_stage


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
