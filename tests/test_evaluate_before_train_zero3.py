import importlib.util
import os
import socket

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl import SFTConfig, SFTTrainer


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


def losses(folder, evaluate, **kwargs):
    options = {"bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1, "learning_rate": 0.01}
    dataset = Dataset.from_list([{"text": "The sky is blue."}])
    args = SFTConfig(folder, max_steps=3, per_device_train_batch_size=1, **options, **kwargs)
    trainer = SFTTrainer(folder, args=args, train_dataset=dataset, eval_dataset=dataset)
    if evaluate:
        trainer.evaluate()
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def train(rank, port, folder, expected):
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # on a CPU it would be compiled first
    config = {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": "auto"}
    backend = None if torch.cuda.is_available() else "gloo"
    assert losses(folder, True, deepspeed=config, ddp_backend=backend) == pytest.approx(expected, abs=1e-2)


@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")
def test_training_goes_as_without_deepspeed(tmp_path):
    AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(train, (port, str(tmp_path), losses(str(tmp_path), False)), nprocs=1)
