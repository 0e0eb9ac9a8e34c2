import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer, Llama4ForCausalLM, Llama4TextConfig

from trl import SFTConfig, SFTTrainer


def test_sft_has_the_models_own_loss(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("trl-internal-testing/tiny-LlamaForCausalLM-3.2")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "intermediate_size_mlp": 16, "head_dim": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    model = Llama4ForCausalLM(Llama4TextConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes, **counts))
    ids = [5, 6, 7, 8]
    expected = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    args = SFTConfig(tmp_path, bf16=False, report_to="none", save_strategy="no", max_steps=1, router_aux_loss_coef=0.0)
    dataset = Dataset.from_list([{"input_ids": ids}])
    trainer = SFTTrainer(model, args=args, train_dataset=dataset, processing_class=tokenizer)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)
