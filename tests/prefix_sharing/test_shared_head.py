"""The LM head projects a shared position once."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.tiny_checkpoints import checkpoint, load
from tests.trainers import build


def test_the_loss_and_its_gradient_from_each_position_once():
    rows = [[*range(20, 60), 70 + number, 90] for number in range(8)]
    trainer = build("sft", [{"input_ids": ids} for ids in rows], checkpoint(vocab_size=5000), prefix_sharing=True)
    model, batch = trainer.model, next(iter(trainer.get_train_dataloader()))
    batch = {name: value.to(model.device) for name, value in batch.items()}
    trainer.compute_loss(model, batch)  # the trial
    with FlopCounterMode(display=False) as counter:
        loss = trainer.compute_loss(model, batch)
    for_a_position = 2 * model.lm_head.weight.numel()
    assert counter.get_total_flops() < 2 * (39 + 8 * 2) * for_a_position < 8 * 41 * for_a_position

    plain = load(vocab_size=5000)[0]
    expected = plain(torch.tensor(rows), labels=torch.tensor(rows)).loss
    (loss.cpu() + expected).backward()
    torch.testing.assert_close(loss.cpu(), expected)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=1e-5, rtol=1e-3)
