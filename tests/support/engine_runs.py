import functools
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers
from transformers import AutoModelForSequenceClassification

from tests.support.tiny_checkpoints import checkpoint


_ROOT = tempfile.TemporaryDirectory(prefix="engines-")


@functools.cache
def reward_model():
    torch.manual_seed(0)
    folder = f"{_ROOT.name}/reward"
    AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=1).save_pretrained(folder)
    return folder


def weights(folder):
    """As a user would load them."""
    adapter = Path(folder, "adapter_model.safetensors")
    if adapter.exists():
        saved = safetensors.torch.load_file(adapter)
        return {name: value for name, value in saved.items() if "original_module" not in name}  # frozen copies
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model.state_dict()
