import pytest
from datasets import Dataset

from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer


def second_is_best(prompts, trainer_state, **kwargs):
    return [-abs(trainer_state.global_step - 2.0)] * len(prompts)


@pytest.mark.parametrize("trainer, config", [(GRPOTrainer, GRPOConfig), (RLOOTrainer, RLOOConfig)])
def test_the_best_model_is_the_one_with_the_highest_reward(tmp_path, trainer, config):
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 3, "max_completion_length": 2}
    args = config(tmp_path, bf16=False, report_to="none", num_generations=8, load_best_model_at_end=True, **options)
    rows = Dataset.from_dict({"prompt": ["Hi"]})
    trainer = trainer("trl-internal-testing/tiny-LlamaForCausalLM-3.2", second_is_best, args, rows, rows)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
