"""`trl merge`: write an adapter and its base as one ordinary model, for serving."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from ..adapters.folders import has_file, hub_options, is_adapter_folder
from ..adapters.loading import load_adapter_folder
from ..adapters.stops import add_stop_token
from ..escaping import escape
from ..trainer.utils import create_model_from_path, get_config_model_id, model_accepts_images


_TOLERANCE = 1e-3  # of the logits' spread


def _dequantized(path: str, architecture: Any, **kwargs: Any) -> Any:
    model = create_model_from_path(path, architecture, **kwargs)
    if getattr(model, "hf_quantizer", None) is None:
        return model
    try:
        return model.dequantize().float()
    except NotImplementedError as error:
        raise ValueError(
            f"The base {path} is quantized in a way that cannot be undone. Name the unquantized model as "
            "`base_model_name_or_path` in adapter_config.json."
        ) from error


def _logits(model: Any) -> torch.Tensor:
    """Of a few tokens, the last of the vocabulary among them."""
    size = model.config.get_text_config().vocab_size
    ids = torch.linspace(0, size - 1, 12).long()[None]
    with torch.no_grad():
        return model.eval()(input_ids=ids.to(model.device)).logits.float()


def _compare(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    difference = (actual - expected).abs().max()
    if not difference <= _TOLERANCE * max(float(expected.abs().max()), 1):
        raise ValueError(
            f"{what} gives other logits than the adapter (by {difference:.3g}), so nothing was written. Serve the "
            "adapter itself, with PEFT."
        )


def _merged(model: Any) -> Any:
    """An adapter may change a tied embedding and not the head, or the two in different ways."""
    base = model.get_base_model()
    config, head = base.config.get_text_config(), base.get_output_embeddings()
    is_tied = head is not None and getattr(
        config, "tie_word_embeddings", getattr(base.config, "tie_word_embeddings", False)
    )
    for layer in head.modules() if is_tied else ():
        if type(layer) is torch.nn.Linear:
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    merged = model.merge_and_unload(safe_merge=True)
    if is_tied:
        head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
        merged.config.tie_word_embeddings = config.tie_word_embeddings = head.weight.equal(embedding.weight)
        head.weight = embedding.weight if config.tie_word_embeddings else head.weight
    return merged


def _write(model: Any, folder: Path, dtype: torch.dtype, options: dict[str, Any]) -> torch.Tensor:
    """Merge and save `model`, and return the logits of its weights as they were rounded."""
    expected = _logits(model)
    merged = _merged(model)
    _compare(_logits(merged), expected, "The merged model")
    source = get_config_model_id(merged.config)
    if has_file(source, "tokenizer_config.json", **hub_options(options)):
        kind = transformers.AutoProcessor if model_accepts_images(merged) else transformers.AutoTokenizer
        processor = kind.from_pretrained(source, **options)
        processor.save_pretrained(folder)
        if merged.can_generate():
            add_stop_token(merged, getattr(processor, "tokenizer", processor).eos_token_id)
    for weight in merged.parameters():
        weight.data = weight.data.to(dtype)
    merged.save_pretrained(folder)
    return _logits(merged.float())


def merge(folder: str, output_dir: str, dtype: str, trust_remote_code: bool, token: str | None = None) -> None:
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
    # In float32, so that the sum is rounded once
    loading = options | {"device_map": None} | ({"num_labels": 1} if config.task_type == "SEQ_CLS" else {})
    kind = transformers.AutoModelForSequenceClassification if config.task_type == "SEQ_CLS" else None
    model = load_adapter_folder(folder, kind, _dequantized, **loading)
    if dtype == "auto":
        base = transformers.AutoConfig.from_pretrained(
            config.base_model_name_or_path, revision=config.revision, **options
        )
        dtype = str(base.dtype or "float32").removeprefix("torch.")

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        written = Path(scratch, "model")
        expected = _write(model, written, getattr(torch, dtype), options)
        del model
        _compare(_logits(create_model_from_path(str(written), kind, **loading)), expected, "The saved model")
        written.replace(target)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="trl merge", description=__doc__)
    parser.add_argument("--model_name_or_path", required=True, help="The adapter's folder.")
    parser.add_argument("--output_dir", required=True, help="A new folder for the model and its tokenizer.")
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    parser.add_argument("--dtype", choices=dtypes, default="auto", help="By default, that of the base.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the base's own modeling code.")
    parser.add_argument("--token", "--hub_token", help="For a gated or private base. By default, that of your login.")
    args = parser.parse_args(argv)
    try:
        merge(args.model_name_or_path, args.output_dir, args.dtype, args.trust_remote_code, args.token)
    except (OSError, ValueError) as error:
        sys.stderr.write(escape(f"error: {error}") + "\n")
        return 1
    sys.stdout.write(escape(f"Wrote the merged model to {args.output_dir}. Its logits equal the adapter's.") + "\n")
    return 0
