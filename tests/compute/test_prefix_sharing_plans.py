"""A batch is planned from its original on the host, unless it has changed since."""

import pytest
import torch

from tests.support.tiny_checkpoints import assistant, checkpoint, image, user
from tests.support.trainers import build
from trl.fork.compute.sharing.planning import packable
from trl.fork.compute.sharing.support import sharing_of


ROW = {"prompt_ids": list(range(20, 30)), "chosen_ids": [40, 41], "rejected_ids": [50, 51]}
IMAGE_ROW = {"prompt": user("?"), "chosen": assistant("cat"), "rejected": assistant("dog"), "image": image()}
NOWHERE = torch.device("meta")  # a device from which nothing can be copied back


def packer_and_batch(row, model_type="llama"):
    trainer = build("dpo", [row], checkpoint(model_type), prefix_sharing=True, pad_to_multiple_of=None)
    packer = sharing_of(trainer.model).packer
    (batch,), _ = trainer.get_batch_samples(iter(trainer.get_train_dataloader()), 1, NOWHERE)
    assert batch["input_ids"].is_meta
    return packer, batch


@pytest.mark.parametrize("row, model_type, own", [(ROW, "llama", 2), (IMAGE_ROW, "qwen2_vl", len("dog") + 2)])
def test_planning_copies_nothing_back(row, model_type, own):
    packer, batch = packer_and_batch(row, model_type)
    assert packer.plan(packable(batch)).size == batch["input_ids"].size(1) + own


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_batch_that_is_changed_after_loading_is_read_from_the_device(is_in_place):
    packer, batch = packer_and_batch(ROW)
    if is_in_place:
        batch["input_ids"][0, 3] = 77
    else:
        batch["attention_mask"] = batch["attention_mask"].clone()
    with pytest.raises(NotImplementedError, match="meta tensor"):
        packer.plan(packable(batch))
