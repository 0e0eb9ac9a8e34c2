import torch

from tests.support.tiny_checkpoints import load
from trl.fork.ppo.batches import prompt_batch
from trl.fork.ppo.rollout import response_mask


def test_a_padded_batch_gives_each_row_its_own_logits():
    model = load()[0]
    inputs = {
        "input_ids": torch.tensor([[5, 6, 7], [8, 9, 9]]),
        "attention_mask": torch.tensor([[1, 1, 1], [1, 0, 0]]),
    }
    responses = torch.tensor([[10, 3, 12], [13, 14, 15]])
    batch = prompt_batch(inputs, model.config).with_responses(responses, response_mask(responses, 3))
    assert batch.unpadded() == ([[5, 6, 7], [8]], [[10, 3], [13, 14, 15]])
    logits = model(**batch.inputs_for(model)).logits
    for row, ids in enumerate([[5, 6, 7, 10, 3], [8, 13, 14, 15]]):
        own = logits[row, batch.tokens["attention_mask"][row].bool()]
        torch.testing.assert_close(own, model(torch.tensor([ids])).logits[0], atol=1e-4, rtol=1e-4)
