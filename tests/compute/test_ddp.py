"""What a step sends between two processes."""

from contextlib import contextmanager
from unittest import mock

import torch
from accelerate.utils import TorchDynamoPlugin
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.distributed import DistributedConfig

from tests.support.budgets import trainer_for, watch
from tests.support.shared_runs import dataset_for
from tests.support.tiny_checkpoints import checkpoint, load, run_two_processes
from tests.support.trainers import trained_weights


def test_two_processes():
    run_two_processes(__file__)


class Reductions(TrainerCallback):
    """Notes each bucket of gradients that DDP reduces."""

    def __init__(self, trainer):
        self.trainer, self.seen = trainer, []
        trainer.add_callback(self)

    def on_train_begin(self, *args, **kwargs):
        def hook(state, bucket):
            self.seen.append(bucket.index())
            return allreduce_hook(state, bucket)

        self.trainer.model_wrapped.register_comm_hook(None, hook)


@contextmanager
def votes():
    from trl.fork.compute.passes.processes import Processes

    with mock.patch.object(Processes, "_vote", autospec=True, side_effect=Processes._vote) as calls:
        yield calls


def count_votes():
    for name in ("SFT", "DPO", "KTO", "GRPO"):
        rows = list(dataset_for("Reward" if name == "DPO" else name, False)) * 4
        with votes() as calls:
            expected = trained_weights(trainer_for(name, rows, max_steps=1))
        assert calls.call_count == 0
        trainer = trainer_for(name, rows, max_steps=1, max_tokens_per_pass=100)
        passes = watch(trainer)
        with votes() as calls:
            torch.testing.assert_close(trained_weights(trainer), expected, atol=2e-5, rtol=1e-4)
        assert 1 <= calls.call_count <= (1 + len(passes) if name == "KTO" else 1)


def compile_regions():
    rows = list(dataset_for("SFT", False)) * 4
    trainer = trainer_for("SFT", rows, max_steps=1, max_tokens_per_pass=100, prefix_sharing=False)
    trainer.accelerator.state.dynamo_plugin = TorchDynamoPlugin(backend="eager", use_regional_compilation=True)
    reductions = Reductions(trainer)
    weights = trained_weights(trainer)
    assert len(reductions.seen) == 1
    torch.testing.assert_close(weights, trained_weights(trainer_for("SFT", rows, max_steps=1)), atol=2e-5, rtol=1e-4)


def evaluate_a_model_that_came_sharded():
    rows = dataset_for("SFT", False)
    options = {"eval_dataset": rows, "processing_class": load()[1], "per_device_eval_batch_size": 3}
    expected = trainer_for("SFT", **options).evaluate()["eval_loss"]
    model = AutoModelForCausalLM.from_pretrained(checkpoint(), distributed_config=DistributedConfig(fsdp_size=2))
    loss = trainer_for("SFT", None, model, max_tokens_per_pass=70, **options).evaluate()["eval_loss"]
    assert abs(loss - expected) < 1e-4


if __name__ == "__main__":
    checkpoint()
    count_votes()
    compile_regions()
    evaluate_a_model_that_came_sharded()
