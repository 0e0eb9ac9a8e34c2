"""The models and the public rows that whole steps are timed on. A case is MODEL:TRAINER:DATA, as in 8b:sft:gsm8k."""

import csv
import importlib
import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from PIL import Image

from .harness import arguments


Row = dict[str, Any]

_ROWS = 256
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# With random weights: Llama-3.1-8B, Qwen2.5-0.5B, Qwen2-VL-2B, and one that is as bound by Python as they are on a GPU
_SHAPES = {
    "8b": ("llama", 128256, (4096, 14336, 32, 32, 8)),
    "0.5b": ("qwen2", 151936, (896, 4864, 24, 14, 2)),
    "2b-vl": ("qwen2_vl", 151936, (1536, 8960, 28, 12, 2)),
    "narrow": ("llama", None, (16, 16, 32, 2, 1)),
}
_MARKS = {"vision_start": "vision_start", "vision_end": "vision_end", "image": "image_pad", "video": "video_pad"}
_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_VISION_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}{% for part in turn.content %}"
    "{{ '" + _IMAGE + "' if part.type == 'image' else part.text }}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)


def _turn(role: str, text: str) -> list[Row]:
    return [{"role": role, "content": text}]


def _questions(name: str, data: Path) -> list[Row]:
    if name == "gsm8k":
        rows = map(json.loads, (data / "gsm8k/test.jsonl").read_text(encoding="utf-8").splitlines())
        return [{"prompt": _turn("user", row["question"]), "answer": row["answer"]} for row in rows]
    if name == "banking77":
        intents = json.loads((data / "banking77/categories.json").read_text(encoding="utf-8"))
        system = _turn("system", "Name the intent: " + ", ".join(intents))
        with (data / "banking77/test.csv").open(encoding="utf-8", newline="") as file:
            return [
                {"prompt": system + _turn("user", row["text"]), "answer": row["category"]}
                for row in csv.DictReader(file)
            ]
    photos = random.Random(0).sample(sorted((data / "sign_digits/Dataset").glob("*/*")), _ROWS)
    prompt = _turn("user", "Which digit is signed?")
    return [{"prompt": prompt, "answer": path.parent.name, "images": [Image.open(path)]} for path in photos]


def _dataset(trainer: str, name: str, data: Path) -> Dataset:
    rng = random.Random(0)
    rows = rng.sample(_questions(name, data), _ROWS)
    answers = [row.pop("answer") for row in rows]
    for number, (row, answer) in enumerate(zip(rows, answers, strict=True)):
        right = _turn("assistant", answer)
        wrong = _turn("assistant", rng.choice([other for other in answers if other != answer]))
        pair = {"chosen": right, "rejected": wrong}
        labelled = {"completion": right if number % 2 else wrong, "label": bool(number % 2)}
        columns: dict[str, Row] = {"sft": {"completion": right}, "dpo": pair, "reward": pair, "kto": labelled}
        row |= columns.get(trainer, {})
    return Dataset.from_list(rows)


def _vision_model(tokenizer: Any, text: Row) -> tuple[Any, Any]:
    tokenizer.add_tokens([f"<|{token}|>" for token in _MARKS.values()], special_tokens=True)
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in _MARKS.items()}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tower = {"depth": 32, "embed_dim": 1280, "num_heads": 16, "hidden_size": text["hidden_size"]}
    size = dict.fromkeys(["shortest_edge", "longest_edge"], 672**2)  # 576 tokens
    parts = transformers.Qwen2VLImageProcessor(size=size), tokenizer, transformers.Qwen2VLVideoProcessor(size=size)
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=True, **ids)
    return config, transformers.Qwen2VLProcessor(*parts, chat_template=_VISION_TEMPLATE)


def _model(name: str, trainer: str, tokenizer_path: str) -> tuple[Any, Any]:
    """A name that is not one of the shapes is that of a real checkpoint."""
    kind: Any = transformers.AutoModelForCausalLM
    options: Row = {"dtype": torch.bfloat16 if torch.cuda.is_available() else torch.float32}
    processor = transformers.AutoProcessor.from_pretrained(tokenizer_path if name in _SHAPES else name)
    if name in _SHAPES:
        model_type, vocabulary, sizes = _SHAPES[name]
        text: Row = dict(zip(_SIZES, sizes, strict=True))
        text |= {"vocab_size": vocabulary or len(processor), "max_position_embeddings": 32768, "bos_token_id": None}
        text |= {"eos_token_id": processor.eos_token_id, "tie_word_embeddings": name != "8b"}
        if model_type == "qwen2_vl":
            config, processor = _vision_model(processor, text)
        else:
            config = transformers.AutoConfig.for_model(model_type, **text)
    else:
        config = transformers.AutoConfig.from_pretrained(name)
    if hasattr(config, "scale_factor"):  # SmolVLM gets one tile for each image
        processor.image_processor.do_image_splitting = False
    if hasattr(config, "vision_config"):
        kind = transformers.AutoModelForImageTextToText
    elif trainer == "reward":
        kind, config.num_labels = transformers.AutoModelForSequenceClassification, 1
    torch.manual_seed(0)
    if name not in _SHAPES:
        return kind.from_pretrained(name, config=config, **options), processor
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return kind.from_config(config, **options), processor


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs between a random model's completions."""
    return [float(sum(ids) % 97) for ids in completion_ids]


def trainer_of(case: str, data: Path, tokenizer: str, size: int = _ROWS, **options: Any) -> Any:
    """It trains a LoRA of rank 16, or all weights if the case ends in `:full`. With `:liger`, Liger's kernels are on."""
    name, trainer, rows, *flags = case.split(":")
    options |= {"learning_rate": 1e-5, "logging_steps": 1, "use_liger_kernel": "liger" in flags}
    more: Row = {"reward_funcs": varied} if trainer in ("grpo", "ppo") else {}
    own: dict[str, Row] = {
        "grpo": {"num_generations": 8, "max_completion_length": 64},
        "ppo": {"response_length": 64, "num_ppo_epochs": 1, "num_sample_generations": 0},
    }
    options |= own.get(trainer, {"max_length": None})
    if "full" not in flags:
        task = "SEQ_CLS" if trainer == "reward" else "CAUSAL_LM"
        more["peft_config"] = LoraConfig(task_type=task, r=16, target_modules=r"(?!.*vis).*layers\.\d+\..*_proj")
    module = importlib.import_module("trl.experimental.ppo" if trainer == "ppo" else "trl")
    title = "Reward" if trainer == "reward" else trainer.upper()
    model, processor = _model(name, trainer, tokenizer)
    args = getattr(module, f"{title}Config")(**arguments(**options))
    dataset = _dataset(trainer, rows, data).take(size)
    return getattr(module, f"{title}Trainer")(
        model=model, args=args, train_dataset=dataset, processing_class=processor, **more
    )
