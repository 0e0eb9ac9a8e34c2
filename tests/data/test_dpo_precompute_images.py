import pytest
from datasets import Dataset, load_from_disk

from tests.support.tiny_checkpoints import (
    EOS,
    IMAGE,
    assistant,
    chat_prompt,
    checkpoint,
    image,
    load,
    logged,
    text_logp,
    user,
)
from tests.support.trainers import build


ROW = {"prompt": user("?"), "chosen": assistant("cat"), "rejected": assistant("a dog")}


def trainer_for(dataset, **kwargs):
    options = {"max_steps": 3, "learning_rate": 1e-3, "per_device_train_batch_size": 2, "eval_dataset": dataset}
    return build("dpo", dataset, checkpoint("qwen2_vl"), **options | kwargs)


def test_training_equals_a_live_reference():
    dataset = Dataset.from_list(
        [ROW | {"images": images} for images in ([image()], None, [image(84, 56), image(seed=1)])]
    )
    live, precomputed = trainer_for(dataset), trainer_for(dataset, precompute_ref_log_probs=True)
    assert precomputed.ref_model is None
    for trainer in (live, precomputed):
        trainer.train()
    assert logged(precomputed, "loss") == pytest.approx(logged(live, "loss"), abs=1e-3)
    assert precomputed.evaluate()["eval_loss"] == pytest.approx(live.evaluate()["eval_loss"], abs=1e-3)


def test_an_edited_image_file_is_scored_again(tmp_path):
    Dataset.from_list([ROW | {"image": str(tmp_path / "a.png")}]).save_to_disk(tmp_path / "data")
    model, processor = load("qwen2_vl")
    for seed in (0, 1):
        image(seed=seed).save(tmp_path / "a.png")
        trainer = trainer_for(load_from_disk(tmp_path / "data"), precompute_ref_log_probs=True)
        expected = text_logp(model, processor, chat_prompt(f"{IMAGE}?"), f"cat{EOS}\n", images=[image(seed=seed)])
        assert trainer.train_dataset[0]["ref_chosen_logps"] == pytest.approx(expected, abs=1e-2)
