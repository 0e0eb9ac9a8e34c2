import pytest
from datasets import Dataset

from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer


@pytest.mark.parametrize("trainer, config", [(GRPOTrainer, GRPOConfig), (RLOOTrainer, RLOOConfig)])
def test_fewer_prompts_than_a_batch(tmp_path, trainer, config):
    args = config(tmp_path, bf16=False, report_to="none", num_generations=2, max_steps=1)
    rows = Dataset.from_dict({"prompt": ["Hi"] * 3})
    with pytest.raises(ValueError, match="has 3 prompts, but one generation batch needs 4"):
        trainer("trl-internal-testing/tiny-LlamaForCausalLM-3.2", lambda **kwargs: [0.0] * 8, args, rows).train()
