import os
import socket

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl import SFTConfig, SFTTrainer


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


def losses(folder, evaluate, batch_size, **kwargs):
    options = {"bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1, "learning_rate": 0.01}
    dataset = Dataset.from_list([{"text": "The sky is blue."}, {"text": "Grass is green."}])
    args = SFTConfig(folder, max_steps=3, per_device_train_batch_size=batch_size, **options, **kwargs)
    trainer = SFTTrainer(folder, args=args, train_dataset=dataset, eval_dataset=dataset)
    if evaluate:
        trainer.evaluate()
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def train(rank, size, port, folder, expected):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    options = {"use_cpu": True}
    if size == 1:
        deepspeed = pytest.importorskip("deepspeed")
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU it would be compiled first
        config = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": "auto"}
        options = {"deepspeed": config, "ddp_backend": None if torch.cuda.is_available() else "gloo"}
    assert losses(folder, True, 2 // size, **options) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("size", [2, 1], ids=["ddp", "zero3"])
def test_training_goes_as_in_one_plain_process(tmp_path, size):
    if size == 1:
        pytest.importorskip("deepspeed")
    AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    expected = losses(str(tmp_path), False, 2)
    torch.multiprocessing.spawn(train, (size, port, str(tmp_path), expected), nprocs=size)
