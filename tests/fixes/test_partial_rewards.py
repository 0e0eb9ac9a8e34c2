import pytest
from datasets import Dataset

from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer


@pytest.mark.parametrize("trainer, config", [(GRPOTrainer, GRPOConfig), (RLOOTrainer, RLOOConfig)])
@pytest.mark.parametrize(
    "first, second, warnings",
    [([-5, -5, None, -5], [1] * 4, 1), ([None] * 4, [1] * 4, 0), ([-5, -5, None, -5], [1, 1, None, 1], 0)],
)
def test_none_for_a_part_of_a_group_is_named_once(tmp_path, caplog, trainer, config, first, second, warnings):
    def judge(**kwargs):
        return first

    options = {"max_steps": 2, "max_completion_length": 2, "num_generations": 4, "per_device_train_batch_size": 4}
    args = config(tmp_path, bf16=False, report_to="none", save_strategy="no", **options)
    rows = Dataset.from_dict({"prompt": ["Hi"]})
    trainer("trl-internal-testing/tiny-LlamaForCausalLM-3.2", [judge, lambda **kwargs: second], args, rows).train()
    assert caplog.text.count("`judge` returned None for only some completions of the prompt 'Hi'") == warnings
