"""Where the packing of a batch is planned, and that a plan is used only for the batch that it was made from."""

import pickle

import pytest
import torch
from datasets import Dataset

from tests.tiny_checkpoints import arguments, assistant, checkpoint, image, load, token_logps, user
from trl import DPOConfig, DPOTrainer
from trl.prefix_sharing import enable_prefix_sharing, share_within_pairs


ROW = {"prompt_ids": list(range(20, 30)), "chosen_ids": [40, 41], "rejected_ids": [50, 51]}
IMAGE_ROW = {"prompt": user("?"), "chosen": assistant("cat"), "rejected": assistant("dog"), "image": image()}


def trainer_for(row=ROW, model_type="llama", **kwargs):
    args = DPOConfig(**arguments(max_steps=2, per_device_train_batch_size=2, **kwargs))
    return DPOTrainer(checkpoint(model_type), None, args, train_dataset=Dataset.from_list([row] * 4))


def only_in_a_worker(keys):
    assert torch.utils.data.get_worker_info() is not None or len(keys[0]) == 12  # or the trial at construction
    return share_within_pairs(keys)


@pytest.mark.parametrize(
    "row, model_type", [(ROW | {"chosen_ids": [40], "rejected_ids": [50]}, "llama"), (IMAGE_ROW, "qwen2_vl")]
)
def test_workers_plan_the_batches(row, model_type):
    trainer, heights = trainer_for(row, model_type, dataloader_num_workers=1), []
    enable_prefix_sharing(trainer, only_in_a_worker)
    for model in (trainer.model, trainer.ref_model):
        model.get_input_embeddings().register_forward_pre_hook(lambda module, args: heights.append(len(args[0])))
    trainer.train()
    assert set(heights) == {1}


def test_a_worker_is_not_sent_the_weights():
    trainer = trainer_for(prefix_sharing=True)
    weights = sum(weight.nbytes for weight in trainer.model.parameters())
    assert len(pickle.dumps(trainer.get_train_dataloader().collate_fn)) < weights / 10


@pytest.mark.parametrize("change", ["tokens in place", "mask in place", "mask replaced"])
def test_a_batch_that_is_changed_after_loading_is_planned_again(change):
    trainer = trainer_for(prefix_sharing=True)
    batch = next(iter(trainer.get_train_dataloader()))
    if change == "mask replaced":
        batch["attention_mask"] = batch["attention_mask"].clone()
    if change == "tokens in place":
        batch["input_ids"][0, 3] = 77
    else:
        batch["attention_mask"][0, :4] = 0
    ids = batch["input_ids"][0, batch["attention_mask"][0] == 1]
    actual = trainer.compute_ref_log_probs(trainer.model, batch)[0][0]
    assert actual.item() == pytest.approx(token_logps(load()[0], {"input_ids": ids[None]}, 2).sum().item(), abs=1e-3)
