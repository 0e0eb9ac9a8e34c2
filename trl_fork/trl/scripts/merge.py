"""`trl merge`: write an adapter and its base as one ordinary model, for serving."""

import argparse
import sys
from pathlib import Path

import torch
import transformers

from ..adapters.loading import has_file, is_adapter_folder
from ..escaping import escape
from ..trainer.utils import create_model_from_path, get_config_model_id, model_accepts_images


def merge(folder: str, output_dir: str, dtype: str, trust_remote_code: bool) -> None:
    from peft import PeftConfig

    if not is_adapter_folder(folder):
        raise ValueError(f"{folder} holds no adapter. Give the --output_dir of a stage that ran with --use_peft.")
    if any(Path(output_dir).glob("*")):
        raise ValueError(f"{output_dir} is not empty. Give a new folder.")
    config, options = PeftConfig.from_pretrained(folder), {"trust_remote_code": trust_remote_code}
    if config.is_prompt_learning:
        raise ValueError(f"{folder} holds virtual tokens, which cannot be merged into weights.")
    if dtype == "auto":
        dtype = transformers.AutoConfig.from_pretrained(config.base_model_name_or_path, **options).dtype or "float32"
    # In float32, so that the sum is rounded once
    if config.task_type == "SEQ_CLS":
        classifier = transformers.AutoModelForSequenceClassification
        model = create_model_from_path(folder, classifier, num_labels=1, device_map=None, **options)
    else:
        model = create_model_from_path(folder, device_map=None, **options)
    merged = model.merge_and_unload(safe_merge=True).to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)

    source = get_config_model_id(merged.config)
    if has_file(source, "tokenizer_config.json"):
        kind = transformers.AutoProcessor if model_accepts_images(merged) else transformers.AutoTokenizer
        processor = kind.from_pretrained(source, **options)
        processor.save_pretrained(output_dir)
        if merged.can_generate():  # an adapter's folder has no generation config, and the stage may have set its EOS
            stops = merged.generation_config.eos_token_id
            stops = [
                *(stops if isinstance(stops, list) else [stops]),
                getattr(processor, "tokenizer", processor).eos_token_id,
            ]
            merged.generation_config.eos_token_id = [token for token in dict.fromkeys(stops) if token is not None]
    merged.save_pretrained(output_dir)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="trl merge", description=__doc__)
    parser.add_argument("--model_name_or_path", required=True, help="The adapter's folder.")
    parser.add_argument("--output_dir", required=True, help="A new folder for the model and its tokenizer.")
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    parser.add_argument("--dtype", choices=dtypes, default="auto", help="By default, that of the base.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the base's own modeling code.")
    args = parser.parse_args(argv)
    try:
        merge(args.model_name_or_path, args.output_dir, args.dtype, args.trust_remote_code)
    except (OSError, ValueError) as error:
        sys.stderr.write(escape(f"error: {error}") + "\n")
        return 1
    sys.stdout.write(escape(f"Wrote the merged model to {args.output_dir}.") + "\n")
    return 0
