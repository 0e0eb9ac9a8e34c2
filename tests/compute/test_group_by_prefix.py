import itertools

import pytest
import torch
from datasets import Dataset

from tests.support.tiny_checkpoints import assistant, checkpoint, image, load, user
from tests.support.trainers import build


def rows_for(name, form):
    """Four prompts, A to D, with three rows each, which lie apart."""
    rows = []
    for index in range(12):
        prompt, answer = user(f"Prompt {'ABCD'[index % 4]}"), assistant(f"Row {index}.")
        if name != "SFT":
            row = {"prompt": prompt, "chosen": answer, "rejected": assistant("No.")}
            implicit = {"chosen": prompt + answer, "rejected": prompt + assistant("No.")}
        else:
            row, implicit = {"prompt": prompt, "completion": answer}, {"messages": prompt + answer}
        with_image = row | {"prompt": user(f"Prompt {index}"), "image": image(seed=index % 4)}
        rows.append({"explicit": row, "implicit": implicit, "images": with_image}[form])
    return Dataset.from_list(rows)


def trainer_for(name="SFT", form="explicit", dataset=None, **kwargs):
    options = {"group_by_prefix": True, "per_device_train_batch_size": 3, "num_train_epochs": 2, "max_steps": -1}
    model = checkpoint("qwen2_vl" if form == "images" else "llama")
    return build(name, dataset or rows_for(name, form), model, **options | kwargs)


def batches(trainer, **kwargs):
    """The numbers of the rows of each batch that is trained on."""
    seen, tokenizer, compute_loss = [], load()[1], trainer.compute_loss

    def record(model, inputs, **options):
        texts = tokenizer.batch_decode(inputs["input_ids"].clamp(max=len(tokenizer) - 1))
        seen.append([int(text.split("Row ")[1].split(".")[0]) for text in texts if "Row " in text])
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = record
    trainer.train(**kwargs)
    return seen


@pytest.mark.parametrize(
    "name, form", [*itertools.product(["SFT", "DPO", "Reward"], ["explicit", "implicit"]), ("DPO", "images")]
)
def test_a_batch_holds_one_group_and_an_epoch_each_row(name, form):
    seen = batches(trainer_for(name, form))
    assert all(len({row % 4 for row in batch}) == 1 for batch in seen)
    assert sorted(sum(seen[:4], [])) == sorted(sum(seen[4:], [])) == list(range(12))
    assert seen[:4] != seen[4:]


def test_the_order_follows_the_seed():
    first, again, other = (batches(trainer_for(seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    whole, resumed = (trainer_for(output_dir=str(tmp_path), save_strategy="steps", save_steps=5) for _ in range(2))
    assert batches(whole)[5:] == batches(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_a_stream_is_refused():
    with pytest.raises(ValueError, match="cannot take a stream"):
        trainer_for(dataset=rows_for("SFT", "explicit").to_iterable_dataset(), max_steps=1).train()


def test_another_order_of_the_rows_is_refused():
    with pytest.raises(ValueError, match="Leave `train_sampling_strategy` unset"):
        trainer_for(train_sampling_strategy="sequential").train()
