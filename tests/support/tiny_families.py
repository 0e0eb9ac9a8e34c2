"""Tiny random checkpoints of more model families, with trl's real chat templates and tokenizers that merge."""

import functools
import re
import tempfile
from importlib.resources import files

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers


_ROOT = tempfile.TemporaryDirectory(prefix="tiny-families-")
_CORPUS = [
    "What is in the picture? A cat. It is a dog, I think.\n\nName a fruit: plum, leek.\n\n\n",
    "user\nassistant\nmodel\nsystem\nUser: Assistant: The sky is blue today.\n",
]
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _SIZES | {"num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
_QWEN = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]


TEMPLATES = sorted(
    path.name[:-6] for path in (files("trl") / "chat_templates").iterdir() if path.name.endswith(".jinja")
)


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def merging_tokenizer(chat_template, eos="</s>", bos="<s>", special=(), adds_bos=True, **kwargs):
    """Byte-level BPE whose merges cross spaces and line breaks. Each mark that the template writes is one token."""
    marks = re.findall(r"<[|｜][^\s<>'\"]+[|｜]>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{3,}\]|</s>", chat_template)
    special = list(dict.fromkeys(filter(None, ["<pad>", bos, eos, *special, *marks])))
    backend = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\w+|[^\w\s]+\n*|\s+"), "isolated")
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([words, bytewise]), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(special)
    backend.add_tokens(["<think>", "</think>"])
    if bos and adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    options = {"pad_token": "<pad>", "eos_token": eos, "bos_token": bos, "chat_template": chat_template}
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **options, **kwargs)


def _text(tokenizer, **config):
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    return _TEXT | ids | {"vocab_size": len(tokenizer)} | config


def _qwen(model_type, template_name):
    tokenizer = merging_tokenizer(template(template_name), "<|im_end|>", None, _QWEN)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    text = _text(tokenizer, rope_parameters=rope)
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"num_position_embeddings": 16, "initializer_range": 0.2}
    if model_type == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    else:
        vision["deepstack_visual_indexes"] = [0]
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN[1:]), strict=True))
    images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 4096**2})
    videos = transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25165824})
    processor = transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=tokenizer.chat_template)
    return transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **ids), processor


def _gemma3():
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = merging_tokenizer(template("gemma3"), "<eos>", "<bos>", marks.values(), extra_special_tokens=marks)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    vision = _SIZES | {"image_size": 32, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=_text(tokenizer), vision_config=vision, mm_tokens_per_image=4, **ids
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=4)


def _paligemma():
    tokenizer = merging_tokenizer("", "<eos>", "<bos>", ["<image>"])
    images = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    images.image_seq_length = 16
    processor = transformers.PaliGemmaProcessor(images, tokenizer)
    vision = _SIZES | {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 8}
    text, image_id = _text(tokenizer, model_type="gemma"), tokenizer.convert_tokens_to_ids("<image>")
    options = {"projection_dim": 32, "hidden_size": 32, "image_token_index": image_id, "vocab_size": len(tokenizer)}
    return transformers.PaliGemmaConfig(vision_config=vision, text_config=text, **options), processor


def _llava_next():
    tokenizer = merging_tokenizer(template("llava_next"), special=["<image>"])
    grid = [[32, 64], [64, 32], [64, 64]]
    config = transformers.LlavaNextConfig(
        vision_config=_SIZES | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16},
        text_config=_text(tokenizer, model_type="llama"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=grid,
    )
    images = transformers.LlavaNextImageProcessor(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}, image_grid_pinpoints=grid
    )
    options = {"patch_size": 16, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, transformers.LlavaNextProcessor(images, tokenizer, chat_template=tokenizer.chat_template, **options)


def _smolvlm():
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    special = ["<image>", "<fake_token_around_image>", "<global-img>", *tiles]
    tokenizer = merging_tokenizer(template("smolvlm"), "<end_of_utterance>", "<|im_start|>", special, adds_bos=False)
    config = transformers.SmolVLMConfig(
        vision_config=_SIZES | {"image_size": 32, "patch_size": 8},
        text_config=_text(tokenizer, model_type="llama"),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    tile = {"longest_edge": 32}
    images = transformers.SmolVLMImageProcessor(size={"longest_edge": 96}, max_image_size=tile)
    sampling = {"fps": 1, "max_frames": 64, "video_size": tile}
    videos = transformers.SmolVLMVideoProcessor(size=tile, max_image_size=tile, video_sampling=sampling)
    return config, transformers.SmolVLMProcessor(images, tokenizer, videos, 4, tokenizer.chat_template)


def _pixtral():
    chat_template = template("mistral_medium_3_5")
    tokenizer = merging_tokenizer(chat_template, special=["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    config = transformers.LlavaConfig(
        vision_config=_SIZES | {"model_type": "pixtral", "image_size": 128, "patch_size": 16, "head_dim": 16},
        text_config=_text(tokenizer, model_type="mistral"),
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        vision_feature_select_strategy="full",
        vision_feature_layer=-1,
    )
    images = transformers.PixtralImageProcessor(size={"longest_edge": 128}, patch_size={"height": 16, "width": 16})
    return config, transformers.PixtralProcessor(images, tokenizer, 16, chat_template=chat_template)


_BUILDERS = {
    "qwen3_vl": functools.partial(_qwen, "qwen3_vl", "qwen3_vl"),
    "qwen3_5": functools.partial(_qwen, "qwen3_5", "qwen3_6"),
    "gemma3": _gemma3,
    "llava_next": _llava_next,
    "smolvlm": _smolvlm,
    "pixtral": _pixtral,
    "paligemma": _paligemma,
}
FAMILIES = list(_BUILDERS)[:-1]


@functools.cache
def family_checkpoint(name):
    config, processor = _BUILDERS[name]()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for weight in model.parameters():
            if weight.ndim > 1 and not weight.any():  # Gemma 3's projection of images starts at zero
                torch.nn.init.normal_(weight, std=0.2)
    folder = tempfile.mkdtemp(prefix=f"{name}-", dir=_ROOT.name)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def load_family(name):
    """Return a fresh `(model, processor)`."""
    path = family_checkpoint(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(path)
    return model, transformers.AutoProcessor.from_pretrained(path)
