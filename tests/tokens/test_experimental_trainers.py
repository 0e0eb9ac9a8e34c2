"""ORPO and CPO read other layouts, and name what they would leave out."""

import importlib

import pytest
from datasets import Dataset

from tests.support.tiny_checkpoints import arguments, assistant, chat_prompt, load


ORCA = {"system": "Be brief.", "question": "Q?", "chosen": "Yes.", "rejected": "No."}


def trainer_of(name, row, **options):
    module = importlib.import_module(f"trl.experimental.{name.lower()}")
    model, tokenizer = load()
    args = getattr(module, f"{name}Config")(**arguments(**options))
    dataset = Dataset.from_list([row], on_mixed_types="use_json")
    return getattr(module, f"{name}Trainer")(model, args=args, train_dataset=dataset, processing_class=tokenizer)


@pytest.mark.parametrize("name", ["ORPO", "CPO"])
def test_orca_pairs_have_their_question(name):
    trainer = trainer_of(name, ORCA)
    row = trainer.train_dataset[0]
    expected = f"Be brief.<|im_end|>\n{chat_prompt('Q?')}"
    assert trainer.processing_class.decode(row["prompt_input_ids"]).endswith(expected)


@pytest.mark.parametrize(
    "name, row, cause",
    [
        ("ORPO", ORCA | {"images": ["a.png"]}, "`images`"),
        ("CPO", ORCA | {"chosen": [assistant("Yes.")[0] | {"weight": 0}]}, "marked as not trained"),
    ],
)
def test_what_would_be_left_out_is_named(name, row, cause):
    with pytest.raises(ValueError, match=f"Row 0 .*{cause}"):
        trainer_of(name, row)
