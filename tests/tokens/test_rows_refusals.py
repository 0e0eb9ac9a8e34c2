"""A row that cannot train as it was meant is refused, with its number and the cause."""

import datetime

import pytest
from datasets import Dataset, Features, Value

from tests.support.reading import read
from tests.support.tiny_checkpoints import arguments, assistant, checkpoint, load, user
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.trainer.dpo_trainer import DataCollatorForPreference


CHAT = {"messages": user("Tree?") + assistant("Oak.")}
ALPACA = {"instruction": "Tree?", "output": "Oak."}


def test_a_dataset_with_no_rows():
    dataset = Dataset.from_dict({"text": []}, features=Features({"text": Value("string")}))
    with pytest.raises(ValueError, match="has no rows"):
        SFTTrainer(checkpoint(), SFTConfig(**arguments()), train_dataset=dataset)


def test_a_row_that_assistant_only_loss_leaves_nothing_of():
    rows = [{"messages": [*CHAT["messages"], {"role": "assistant", "content": "No.", "weight": 0}]}]
    dataset = Dataset.from_list([*rows, {"messages": user("Tree?")}], on_mixed_types="use_json")
    with pytest.raises(ValueError, match="Row 1 .*leaves nothing of it"):
        SFTTrainer(checkpoint(), SFTConfig(**arguments(assistant_only_loss=True)), train_dataset=dataset)


def test_a_collator_that_would_score_a_masked_turn():
    chosen = [{"role": "assistant", "content": "Moss.", "weight": 0}, *user("Sure?"), *assistant("Oak.")]
    row = {"prompt": user("Tree?"), "chosen": chosen, "rejected": assistant("Moss.")}
    dataset = Dataset.from_list([row], on_mixed_types="use_json")
    with pytest.raises(ValueError, match="Row 0 .*not to be scored"):
        DPOTrainer(checkpoint(), None, DPOConfig(**arguments()), DataCollatorForPreference(0), dataset)


def test_a_prompt_that_ends_inside_a_token_is_named(caplog):
    model, processor = load("qwen2_vl")
    dataset = Dataset.from_list([{"prompt": "Say <|vision_", "completion": "end|> now"}])
    SFTTrainer(model, SFTConfig(**arguments()), train_dataset=dataset, processing_class=processor)
    assert "its prompt ends in '<|vision_' at inference" in caplog.text


FAULTS = {
    "one form": ("sft", {"prompt": "Tree?", "completion": "Oak."}, {"completion": assistant("Oak.")}),
    "no answer after a prompt": ("kto", CHAT | {"label": True}, {"messages": user("Tree?")}),
    "a function call must look like": ("sft", CHAT, {"messages": [{"role": "function_call", "content": "[1]"}]}),
    "kind 'words', which is not read": ("sft", CHAT, {"messages": user([{"words": "Tree?"}]) + assistant("Oak.")}),
    "a turn must look like": ("sft", CHAT, {"messages": [{"content": "Tree?"}]}),
    "`history` must look like": ("sft", ALPACA | {"history": [["Hi", "Hello"]]}, {"history": [["Hi"]]}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_malformed_row(cause):
    task, good, change = FAULTS[cause]
    dataset = Dataset.from_list([good, good | change], on_mixed_types="use_json")
    with pytest.raises(ValueError, match=f"Row 1 .*{cause}"):
        read(dataset, task)


def test_a_turn_that_holds_what_json_cannot():
    turn = {"from": "human", "value": "Tree?", "sent": datetime.date(2024, 1, 2)}
    dataset = Dataset.from_list([{"conversations": [turn, turn | {"from": "gpt"}]}])
    with pytest.raises(ValueError, match="a turn holds a date"):
        read(dataset, "sft")


def test_arguments_of_the_wrong_kind():
    with pytest.raises(ValueError, match="`task` must be one of"):
        read(Dataset.from_list([CHAT]), "orpo")
    with pytest.raises(ValueError, match="`dataset_columns` must be a dictionary"):
        read(Dataset.from_list([CHAT]), "sft", ["messages"])
