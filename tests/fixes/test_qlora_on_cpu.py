import pytest
import torch
from datasets import Dataset
from torch.nn.utils import parameters_to_vector
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from trl import SFTConfig, SFTTrainer


bitsandbytes = pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")

MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"
IDS = torch.arange(10, 26)[None]
ROWS = Dataset.from_dict({"input_ids": IDS.tolist()})
HAS_AVX512_BF16 = getattr(bitsandbytes.functional, "has_avx512bf16", lambda: False)()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True, raising=False)
    # A row of each weight holds whole blocks of 64, as in real models
    config = AutoConfig.from_pretrained(MODEL, hidden_size=64, intermediate_size=64, head_dim=32)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(tmp_path)
    return tmp_path


def qlora(folder):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, device_map={"": "cpu"})
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train()


def one_step(model, folder):
    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    args = SFTConfig(folder / "out", use_cpu=True, bf16=False, report_to="none", **options)
    return SFTTrainer(model, args, train_dataset=ROWS, processing_class=AutoTokenizer.from_pretrained(MODEL))


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def test_the_gradient_is_right_after_an_evaluation(folder):
    plain = qlora(folder)
    plain(IDS, labels=IDS).loss.backward()
    expected = parameters_to_vector(weight.grad for weight in trained(plain))

    trainer = one_step(qlora(folder), folder)
    before = parameters_to_vector(trained(trainer.model)).float()
    trainer.evaluate(ROWS)
    trainer.train()

    step = before - parameters_to_vector(trained(trainer.model)).float()
    assert (step - expected).norm() < 0.03 * expected.norm()  # the trainer holds a QLoRA adapter in bfloat16


@pytest.mark.skipif(not HAS_AVX512_BF16, reason="Only a CPU with AVX512-BF16 can run the repacked weights")
def test_a_model_that_is_already_repacked_is_evaluated_but_not_trained(folder):
    expected = qlora(folder)(IDS, labels=IDS).loss.item()
    model = qlora(folder)
    model.eval().generate(IDS, max_new_tokens=1)

    trainer = one_step(model, folder)
    assert trainer.evaluate(ROWS)["eval_loss"] == pytest.approx(expected, rel=0.01)
    with pytest.raises(ValueError, match="Load the model again"):
        trainer.train()
