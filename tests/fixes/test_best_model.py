import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptEncoderConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback

from trl import SFTConfig, SFTTrainer


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"
ADAPTERS = {
    "named": (LoraConfig(task_type="CAUSAL_LM"), "mine"),
    "p-tuning": (PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=8), "default"),
}


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


class SecondIsBest(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, model, **kwargs):
        metrics["eval_loss"] = abs(state.global_step - 2)
        self.best = weights(model) if state.global_step == 2 else getattr(self, "best", None)


@pytest.mark.parametrize("adapter, save_steps", [(None, 4), ("named", 1), ("p-tuning", 1)])
def test_the_best_model_is_the_one_that_is_kept(tmp_path, adapter, save_steps):
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model = get_peft_model(model, *ADAPTERS[adapter]) if adapter else model
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": save_steps, "save_total_limit": 1}
    options |= {"max_steps": 4, "learning_rate": 0.01, "load_best_model_at_end": True}
    args = SFTConfig(tmp_path, bf16=False, report_to="none", gradient_checkpointing=False, **options)
    rows, callback = Dataset.from_dict({"text": ["Hi there"]}), SecondIsBest()
    SFTTrainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=[callback]).train()
    assert weights(model).equal(callback.best)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
