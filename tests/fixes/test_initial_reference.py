import math
import threading

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

import trl


# The loss of a policy that equals its reference
@pytest.mark.parametrize("name, loss", [("DPO", math.log(2)), ("KTO", 0.5)])
def test_the_reference_is_the_model_as_it_was_passed(tmp_path, name, loss):
    model = AutoModelForCausalLM.from_pretrained("trl-internal-testing/tiny-LlamaForCausalLM-3.2", dtype=torch.float32)
    model.lm_head.weight.data *= 5
    dataset = Dataset.from_list([{"prompt": "It is", "chosen": " blue.", "rejected": " a bright green."}])
    args = getattr(trl, f"{name}Config")(tmp_path, bf16=False, report_to="none", max_steps=1, learning_rate=0.1)
    before = model.lm_head.weight.detach().clone()
    trainer = getattr(trl, f"{name}Trainer")(model, args=args, train_dataset=dataset)
    assert trainer.train().training_loss == pytest.approx(loss, abs=1e-4)
    assert trainer.ref_model.lm_head.weight.cpu().equal(before) and not model.lm_head.weight.cpu().equal(before)


def changed_model():
    model = AutoModelForCausalLM.from_pretrained("trl-internal-testing/tiny-LlamaForCausalLM-3.2", dtype=torch.float32)
    model.lm_head.weight.data *= 5
    return model


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_the_first_kl_is_zero(tmp_path, name):
    options = {"bf16": False, "report_to": "none", "max_steps": 1, "logging_steps": 1, "max_completion_length": 4}
    trainer = getattr(trl, f"{name}Trainer")(
        changed_model(),
        reward_funcs=lambda completions, **kwargs: [float(len(text)) for text in completions],
        args=getattr(trl, f"{name}Config")(tmp_path, beta=0.1, **options),
        train_dataset=Dataset.from_list([{"prompt": "It is"}] * 4),
    )
    trainer.train()
    assert trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-4)


CHANGES = {
    "compiled": lambda mlp: setattr(mlp, "forward", torch.compile(mlp.forward, backend="eager")),
    "lock": lambda mlp: setattr(mlp, "lock", threading.Lock()),
    "weight_norm": lambda mlp: torch.nn.utils.weight_norm(mlp.up_proj),
    "activation": lambda mlp: setattr(mlp, "last", mlp.up_proj.weight * 2),
}


def reference_of(model, folder):
    dataset = Dataset.from_list([{"prompt": "It is", "chosen": " blue.", "rejected": " green."}])
    args = trl.DPOConfig(folder, bf16=False, use_cpu=True, report_to="none")
    return trl.DPOTrainer(model, args=args, train_dataset=dataset).ref_model


@pytest.mark.parametrize("change", CHANGES)
def test_the_reference_stays_when_the_policy_moves(tmp_path, change):
    model, ids = changed_model(), torch.tensor([[5, 6, 7]])
    expected = model(ids).logits
    CHANGES[change](model.model.layers[0].mlp)
    reference = reference_of(model, tmp_path)
    for weight in model.parameters():
        weight.data += 1
    torch.testing.assert_close(reference(ids).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_closure_that_cannot_be_copied_is_refused(tmp_path):
    model = changed_model()
    forward = model.model.layers[0].mlp.forward
    model.model.layers[0].mlp.forward = lambda hidden: 2 * forward(hidden)
    with pytest.raises(ValueError, match="layers.0.mlp.*Pass `ref_model`"):
        reference_of(model, tmp_path)
