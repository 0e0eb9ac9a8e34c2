"""
A pytest plugin that answers to the names of trl's tiny Hub checkpoints with ours, offline.

The test of a fix names those checkpoints, so that it runs unchanged in a checkout of trl.
"""

import os
import shutil
import tempfile
from pathlib import Path

import pytest


STAND_INS = {"tiny-LlamaForCausalLM-3.2": "llama", "tiny-Qwen2VLForConditionalGeneration": "qwen2_vl"}
_COMMIT = "0" * 40
_CACHE = tempfile.TemporaryDirectory(prefix="hub-stand-ins-")
os.environ["HF_HUB_CACHE"] = _CACHE.name  # it is read when huggingface_hub is imported


@pytest.fixture(scope="session", autouse=True)
def hub_stand_ins():
    from tests.support.tiny_checkpoints import checkpoint

    for name, model_type in STAND_INS.items():
        repository = Path(_CACHE.name, f"models--trl-internal-testing--{name}")
        shutil.copytree(checkpoint(model_type), repository / "snapshots" / _COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(_COMMIT)
