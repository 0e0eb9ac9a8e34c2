"""`trl merge`: write an adapter and its base as one ordinary model, for serving."""

import argparse
import gc
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers.utils import cached_file

from trl.trainer.utils import create_model_from_path

from ..adapters.loading import is_adapter_folder, load_adapter_folder
from ..adapters.merging import Rounding, merged, probe_logits, refuse_different
from ..adapters.stacking import is_taken_from_base
from ..adapters.stages import saved_processor
from ..adapters.tokens import add_stop_token
from ..checkpoints.folder import copy_draw_mark
from ..common.escaping import escape


def _dequantized(path: str, architecture: Any, **kwargs: Any) -> Any:
    model = create_model_from_path(path, architecture, **kwargs)
    if getattr(model, "hf_quantizer", None) is None:
        return model
    try:
        return model.dequantize().to("cpu", torch.float32)  # bitsandbytes takes a GPU if there is one
    except NotImplementedError as error:
        raise ValueError(
            f"The base {path} is quantized in a way that cannot be undone. Name the unquantized model as "
            "`base_model_name_or_path` in adapter_config.json."
        ) from error


def _unloaded_tensors(model: Any, base_file: Callable[[str], str | None]) -> dict[str, torch.Tensor]:
    """The base's tensors that transformers passes over, such as those for multi-token prediction."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    tensors: dict[str, torch.Tensor] = {}
    index = base_file("model.safetensors.index.json") if patterns else None
    names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else ["model.safetensors"]
    for path in filter(None, map(base_file, names if patterns else ())):
        with safetensors.safe_open(path, "pt") as file:
            keys = [key for key in file.keys() if any(re.search(pattern, key) for pattern in patterns)]
            tensors |= {key: file.get_tensor(key) for key in keys}
    return tensors


def _save(model: Any, folder: Path, config: Any, options: dict[str, Any]) -> None:
    """`config` is the adapter's. What we do not change is carried over from its base."""
    place = {"revision": config.revision, "token": options["token"], "_raise_exceptions_for_missing_entries": False}
    base_file = partial(cached_file, config.base_model_name_or_path, **place)
    if (processor := saved_processor(model, **options)) is not None:
        processor.save_pretrained(folder)
        if model.can_generate():
            add_stop_token(model, getattr(processor, "tokenizer", processor).eos_token_id)
    model.save_pretrained(folder, state_dict=_unloaded_tensors(model, base_file) | model.state_dict())
    if vocabulary := base_file("tokenizer.model"):
        shutil.copyfile(vocabulary, folder / "tokenizer.model")


def merge(folder: str, output_dir: str, dtype: str, trust_remote_code: bool, token: str | None = None) -> str:
    """Return a line on how far the logits of what was written are from the adapter's."""
    from peft import PeftConfig

    options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "token": token}
    target = Path(output_dir).absolute()
    if not is_adapter_folder(folder, token=token):
        raise ValueError(f"{folder} holds no adapter. Give the --output_dir of a stage that ran with --use_peft.")
    if any(target.glob("*")):
        raise ValueError(f"{output_dir} is not empty. Give a new folder.")
    config = PeftConfig.from_pretrained(folder, token=token)
    if config.is_prompt_learning:
        raise ValueError(f"{folder} holds virtual tokens, which cannot be merged into weights.")
    base = transformers.AutoConfig.from_pretrained(config.base_model_name_or_path, revision=config.revision, **options)
    saved_dtype = str(base.dtype or "float32").removeprefix("torch.")
    dtype = saved_dtype if dtype == "auto" else dtype
    # Nothing may be rounded before the sum is, so the base stays in half precision only if it is saved and written so
    changes_base = is_taken_from_base(config) or getattr(config, "init_lora_weights", None) == "loftq"
    held_dtype = dtype if dtype == saved_dtype and not changes_base else "float32"
    loading = options | {"device_map": None} | ({"num_labels": 1} if config.task_type == "SEQ_CLS" else {})
    kind = transformers.AutoModelForSequenceClassification if config.task_type == "SEQ_CLS" else None
    model = load_adapter_folder(folder, kind, _dequantized, dtype=held_dtype, **loading)
    of_adapter = probe_logits(model)
    rounding = Rounding(getattr(torch, dtype))
    model = merged(model, rounding)
    of_merged = probe_logits(model)
    if dtype == "float32":
        refuse_different(of_merged, of_adapter, "The merged model")

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        written = Path(scratch, "model")
        _save(model, written, config, options)
        copy_draw_mark(Path(folder), written)
        del model
        gc.collect()  # or two models would be held at once
        of_written = probe_logits(create_model_from_path(str(written), kind, dtype=dtype, **loading))
        refuse_different(of_written, of_merged, "The saved model")
        written.replace(target)
    difference = (of_written - of_adapter).abs().max()
    line = f"As written, in {dtype}, its logits differ from the adapter's by up to {difference:.2g}."
    if dtype == "float32":
        return line
    return f"{line} Rounding kept {rounding.share:.0%} of the update, and added noise that --dtype float32 avoids."


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="trl merge", description=__doc__)
    parser.add_argument("--model_name_or_path", required=True, help="The adapter's folder.")
    parser.add_argument("--output_dir", required=True, help="A new folder for the model and its tokenizer.")
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    parser.add_argument("--dtype", choices=dtypes, default="auto", help="By default, that of the base.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the base's own modeling code.")
    parser.add_argument("--token", "--hub_token", help="For a gated or private base. By default, that of your login.")
    args = parser.parse_args(argv)
    comparison = merge(args.model_name_or_path, args.output_dir, args.dtype, args.trust_remote_code, args.token)
    sys.stdout.write(escape(f"Wrote the merged model to {args.output_dir}. {comparison}") + "\n")
    return 0
