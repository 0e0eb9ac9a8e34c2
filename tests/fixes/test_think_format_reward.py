import pytest
from datasets import Dataset
from transformers import AutoTokenizer

import trl
from trl.rewards import think_format_reward


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
@pytest.mark.parametrize("opening, expected", [("<think>\n", [1, 0, 0]), ("", [0, 1, 0])])
def test_the_block_is_opened_once(tmp_path, name, opening, expected):
    tokenizer, rewards = AutoTokenizer.from_pretrained(MODEL), []
    tokenizer.chat_template = (
        "{{ messages[0].content }}{% if add_generation_prompt %} Answer:" + opening + "{% endif %}"
    )

    def reward(completions, **kwargs):
        texts = ["Why.</think>Yes", "<think>Why.</think>Yes", "Why"]
        rewards.extend(think_format_reward([[{"content": text}] for text in texts], **kwargs))
        return rewards

    options = {"num_generations": 3, "per_device_train_batch_size": 3, "max_completion_length": 2, "max_steps": 1}
    args = getattr(trl, f"{name}Config")(tmp_path, bf16=False, report_to="none", save_strategy="no", **options)
    dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": "Is it?"}]}])
    getattr(trl, f"{name}Trainer")(MODEL, reward, args, dataset, processing_class=tokenizer).train()
    assert rewards == expected


def test_a_block_that_was_parsed_out():
    turns = [{"reasoning_content": "Why.", "content": "Yes"}, {"reasoning_content": "Wh", "content": ""}]
    assert think_format_reward([[turn] for turn in turns]) == [1, 0]
