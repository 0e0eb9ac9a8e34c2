import os
import socket

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl import DPOConfig, DPOTrainer


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"


def precompute(rank, port, path, folder):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    dataset = Dataset.from_list([{"prompt": "It is", "chosen": text, "rejected": " no"} for text in (" red", " blue")])
    args = DPOConfig(folder, use_cpu=True, bf16=False, report_to="none", precompute_ref_log_probs=True)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    trainer = DPOTrainer(model.float(), args=args, train_dataset=dataset, processing_class=tokenizer)
    for row in trainer.train_dataset:
        ids = torch.tensor(row["prompt_ids"] + row["chosen_ids"])
        logps = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        assert row["ref_chosen_logps"] == pytest.approx(logps[-len(row["chosen_ids"]) :].sum().item(), abs=1e-3)


def test_both_processes_get_the_log_probs(tmp_path):
    AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(tmp_path / "model")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(precompute, (port, tmp_path / "model", tmp_path / "out"), nprocs=2)
