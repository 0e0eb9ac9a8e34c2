"""A model for which sharing would not be exact is refused, and a batch that cannot be packed is left as it is."""

import accelerate
import pytest
import torch

from tests.support.shared_pairs import trainer_for
from tests.support.tiny_checkpoints import IMAGE, checkpoint, image, load
from tests.support.tiny_families import load_family
from trl.fork.compute.sharing.chains import ARGUMENT
from trl.fork.compute.sharing.media import CannotPack
from trl.fork.compute.sharing.planning import packable
from trl.fork.compute.sharing.support import set_prefix_sharing, sharing_of


def edit_arguments(module, edit):
    """Make `module` get its arguments as that of another architecture would, when the row is packed."""

    def hook(module, args, kwargs):
        return args, edit(kwargs) if ARGUMENT in kwargs else kwargs

    module.register_forward_pre_hook(hook, with_kwargs=True)


def without_chains(kwargs):
    return {key: value for key, value in kwargs.items() if key != ARGUMENT}


EDITS = {
    "build their own masks": lambda kwargs: kwargs | {"attention_mask": torch.zeros(1, 1, 19, 19)},
    "position bias": lambda kwargs: kwargs | {"position_bias": torch.ones(1, 1, 19, 19)},
    "fails on a packed row": lambda kwargs: kwargs | {"hidden_states": kwargs["hidden_states"].expand(2, -1, -1)},
    "ignores the registered attention function": without_chains,
}


def assert_refused(model, cause):
    with pytest.raises(ValueError, match=f"would not be exact.*{cause}"):
        set_prefix_sharing(trainer_for(prefix_sharing=False), [model], True)
        model(torch.tensor([[20, 21]]), use_cache=False)


@pytest.mark.parametrize("cause", EDITS)
def test_attention_that_works_in_another_way(cause):
    model = load()[0]
    edit_arguments(model.model.layers[0].self_attn, EDITS[cause])
    assert_refused(model, cause)


def test_attention_that_is_not_causal():
    model = load()[0]
    model.model.layers[0].self_attn.is_causal = False
    assert_refused(model, "is not causal")


def test_a_window_that_the_attention_function_is_not_told_of():
    assert_refused(load(sliding_window=64)[0], "through a mask alone")


def test_a_convolution_that_the_config_does_not_mention():
    model = load()[0]
    model.model.layers[0].conv = torch.nn.Conv1d(32, 32, 2)
    assert_refused(model, "convolutional or recurrent layers")


def test_a_recurrent_layer_that_gets_no_arguments():
    model = load_family("qwen3_5")[0]
    edit_arguments(model.model.language_model.layers[0].linear_attn, without_chains)
    assert_refused(model, "recurrent layers get no arguments")


def test_context_parallelism(monkeypatch):
    trainer = trainer_for(prefix_sharing=False)
    monkeypatch.setattr(accelerate.Accelerator, "parallelism_config", accelerate.ParallelismConfig(cp_size=2))
    with pytest.raises(ValueError, match="cut the row up"):
        set_prefix_sharing(trainer, [trainer.model], True)


BATCHES = {
    "has no tokens": lambda batch: {"attention_mask": batch["attention_mask"] * 0},
    "an `attention_mask` of their shape": lambda batch: {"attention_mask": batch["attention_mask"][:, None]},
    "do not match its pixels": lambda batch: {"pixel_values": batch["pixel_values"][1:]},
    "lacks `mm_token_type_ids`": lambda batch: {"mm_token_type_ids": None},
}


@pytest.mark.parametrize("cause", BATCHES)
def test_a_batch_that_cannot_be_packed(cause):
    trainer = trainer_for(model=checkpoint("qwen2_vl"))
    packer = sharing_of(trainer.model).packer
    batch = dict(trainer.processing_class(text=[IMAGE + "cat"] * 2, images=[image()] * 2, return_tensors="pt"))
    assert packer.plan(packable(batch)).size == batch["input_ids"].size(1)
    with pytest.raises(CannotPack, match=cause):
        packer.plan(packable(batch | BATCHES[cause](batch)))
