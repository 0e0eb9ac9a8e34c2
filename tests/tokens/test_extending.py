"""Code that extends stock trl keeps working."""

import copy
import pickle

import pytest
from datasets import Dataset
from transformers import Trainer, TrainingArguments

import trl
from tests.support.tiny_checkpoints import EOS, arguments, assistant, checkpoint, image, load, user
from tests.support.trainers import build, texts
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling, DataCollatorForVisionLanguageModeling


CHAT = {"messages": user("What?") + assistant("A cat.")}
SINGLE = {"prompt": user("What?"), "completion": assistant("A cat.")}
PAIR = {"prompt": user("What?"), "chosen": assistant("A cat."), "rejected": assistant("No.")}
ROWS = {"sft": SINGLE, "dpo": PAIR, "reward": PAIR, "kto": SINGLE | {"label": True}}
CLASSES = {"sft": trl.SFTTrainer, "dpo": trl.DPOTrainer, "reward": trl.RewardTrainer, "kto": trl.KTOTrainer}


@pytest.mark.parametrize("method, row", [("_collate_language_modeling", CHAT), ("_collate_prompt_completion", SINGLE)])
def test_a_collators_own_method_is_called(method, row):
    def last_four(self, examples):
        batch = getattr(DataCollatorForVisionLanguageModeling, method)(self, examples)
        batch["labels"][:, :-4] = -100
        return batch

    collator = type("Mine", (DataCollatorForVisionLanguageModeling,), {method: last_four})(load("qwen2_vl")[1])
    trainer = build(
        "sft", Dataset.from_list([row | {"image": image()}]), checkpoint("qwen2_vl"), data_collator=collator
    )
    assert texts(trainer)[0][1] == f"t.{EOS}\n"


@pytest.mark.parametrize("name", ROWS)
def test_preparation_uses_what_it_is_given(name):
    trainer = build(name, [ROWS[name]] * 2)
    tokenizer, args = load()[1], copy.copy(trainer.args)
    tokenizer.chat_template, args.max_length = "{% for turn in messages %}{{ turn.content }}{% endfor %}", 20
    long = ROWS[name] | {"prompt": user("Why" * 9)}
    options = (False, None) if name == "sft" else ()
    (row,) = trainer._prepare_dataset(Dataset.from_list([ROWS[name], long]), tokenizer, args, *options, "eval")
    ids = row.get("input_ids") or row.get("prompt_ids", []) + (row.get("chosen_ids") or row["completion_ids"])
    assert tokenizer.decode(ids) == "What?A cat."


@pytest.mark.parametrize("name", ["sft", "dpo", "kto"])
def test_an_override_of_preparation_is_skipped_for_images(name):
    class Mine(CLASSES[name]):
        def _prepare_dataset(self, dataset, *args):
            return dataset.remove_columns("image")

    dataset = Dataset.from_list([ROWS[name] | {"image": image()}] * 2)
    trainer = build(name, dataset, checkpoint("qwen2_vl"), trainer_class=Mine)
    assert "pixel_values" in next(iter(trainer.get_train_dataloader()))
    assert trainer.evaluate(dataset)["eval_loss"] == pytest.approx(
        trainer.evaluate(trainer.train_dataset)["eval_loss"]
    )


def test_the_collator_stays_itself_while_the_loader_is_built():
    class Mine(trl.SFTTrainer):
        def _get_train_sampler(self, *args):
            self.data_collator.seen = self.data_collator.pad_token_id
            return super()._get_train_sampler(*args)

    collator = type("Own", (DataCollatorForLanguageModeling,), {})(0)
    build("sft", [SINGLE], trainer_class=Mine, data_collator=collator, max_steps=1).train()
    assert collator.seen == 0


@pytest.mark.parametrize("name", CLASSES)
def test_a_subclass_that_skips_trls_constructor(name):
    class Mine(CLASSES[name]):
        __init__, compute_loss, training_step = Trainer.__init__, Trainer.compute_loss, Trainer.training_step
        log, prediction_step = Trainer.log, Trainer.prediction_step
        _skip_prepare_dataset = calculate_KL = False  # what stock's own methods read

    dataset = Dataset.from_list([{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}])
    args = TrainingArguments(**arguments(max_steps=1, remove_unused_columns=False))
    trainer = Mine(load()[0], args, train_dataset=dataset, eval_dataset=dataset)
    loss = trainer.evaluate()["eval_loss"] if name != "reward" else None
    assert trainer.train().training_loss == pytest.approx(loss) or name == "reward"


def test_an_explicit_text_field_wins_over_conversations():
    row = {"conversations": CHAT["messages"], "story": "Once."}
    assert texts(build("sft", [row], dataset_text_field="story"))[0][0] == f"<s>Once.{EOS}"


@pytest.mark.parametrize("name", ["sft", "dpo", "kto"])
def test_an_image_stream_pickles(name):
    stream = Dataset.from_list([ROWS[name] | {"image": image()}] * 2).to_iterable_dataset()
    trainer = build(name, stream, checkpoint("qwen2_vl"), max_steps=1)
    dataset, collator = pickle.loads(pickle.dumps((trainer.train_dataset, trainer.data_collator)))
    assert len(collator(list(dataset))["image_grid_thw"]) == (4 if name == "dpo" else 2)


@pytest.mark.parametrize("column", ["image", "video"])
@pytest.mark.parametrize("name", ["sft", "reward"])
def test_a_column_of_file_names_is_refused_with_the_way_out(name, column):
    rows = [ROWS[name] | {column: "clips/0001.mp4"}]
    with pytest.raises(ValueError, match=f'Row 0 .*`dataset_columns` to {{"{column}": null}}'):
        build(name, rows)
    assert len(build(name, rows, dataset_columns={column: None}).train_dataset) == 1
