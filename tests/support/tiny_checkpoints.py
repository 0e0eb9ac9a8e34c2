"""Tiny random checkpoints that are built offline, and plain-transformers computations to compare trainers with."""

import atexit
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors


EOS = "<|im_end|>"
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
VISION_MODELS = ["qwen2_vl", "qwen2_5_vl"]

_SPECIAL_TOKENS = ["<pad>", "<s>", "<|im_start|>", EOS]
_VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_CHAT_TEMPLATE = (
    "{% macro render(content) %}{% if content is string %}{{ content }}{% else %}{% for part in content or [] %}"
    "{% if part.type == 'image' %}" + IMAGE + "{% elif part.type == 'video' %}" + VIDEO + "{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}{% endif %}{% endmacro %}"
    "{% if tools %}{{ 'Tools: ' + tools | map(attribute='function.name') | join(' ') + '\n' }}{% endif %}"
    "{% if style %}{{ 'Style: ' + style + '\n' }}{% endif %}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}{% if message.role == 'assistant' %}"
    "{% generation %}{{ render(message.content) + '<|im_end|>\n' }}{% endgeneration %}"
    "{% else %}{{ render(message.content) + '<|im_end|>\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# At the default `initializer_range` of 0.02, a wrong mask or position barely moves the output
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}
_ROOT = tempfile.TemporaryDirectory(prefix="tiny-checkpoints-")


def _tokenizer(vision):
    """One token for each byte. Without `vision`, it puts BOS before plain text, as Llama's does."""
    alphabet = _SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL_TOKENS + _VISION_TOKENS * vision)
    kwargs = {"pad_token": "<pad>", "eos_token": EOS, "model_input_names": ["input_ids", "attention_mask"]}
    if vision:
        tokenizer = transformers.Qwen2TokenizerFast(tokenizer_object=backend, unk_token=None, **kwargs)
    else:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", **kwargs)
    tokenizer.chat_template = _CHAT_TEMPLATE
    return tokenizer


def _vision_checkpoint(model_type, tokenizer, text_config):
    vision_config = {"depth": 2, "num_heads": 2, "initializer_range": 0.2}
    if model_type == "qwen2_vl":
        vision_config |= {"embed_dim": 16, "hidden_size": text_config["hidden_size"]}
        processor_class = transformers.Qwen2VLProcessor
    else:
        vision_config |= {"hidden_size": 16, "intermediate_size": 32, "fullatt_block_indexes": [1]}
        vision_config |= {"out_hidden_size": text_config["hidden_size"]}
        processor_class = transformers.Qwen2_5_VLProcessor
    half = text_config["hidden_size"] // text_config["num_attention_heads"] // 2
    rope = {"rope_type": "default", "mrope_section": [half // 2, half // 4, half // 4]}
    start, end, image_id, video_id = tokenizer.convert_tokens_to_ids(_VISION_TOKENS)
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config | {"rope_scaling": rope},
        vision_config=vision_config,
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image_id,
        video_token_id=video_id,
    )
    processor = processor_class(
        image_processor=transformers.Qwen2VLImageProcessor(),
        video_processor=transformers.Qwen2VLVideoProcessor(size={"shortest_edge": 56**2, "longest_edge": 448**2}),
        tokenizer=tokenizer,
        chat_template=_CHAT_TEMPLATE,
    )
    return transformers.AutoModelForImageTextToText.from_config(config), processor


def checkpoint(model_type="llama", **config):
    """
    Return the folder of a tiny checkpoint, with its tokenizer or processor. It is the same in every process.

    In a distributed run, call it before making any training arguments: from then on only the main process can save.
    """
    return _build(model_type, **config)


@functools.cache
def _build(model_type, **config):
    tokenizer = _tokenizer(vision=model_type in VISION_MODELS)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    config = {key: list(value) if isinstance(value, tuple) else value for key, value in config.items()}
    config = _SIZES | ids | {"vocab_size": len(tokenizer)} | config
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if model_type in VISION_MODELS:
            model, processor = _vision_checkpoint(model_type, tokenizer, config)
        else:
            config = transformers.AutoConfig.for_model(model_type, **config)
            model, processor = transformers.AutoModelForCausalLM.from_config(config), tokenizer
    folder = tempfile.mkdtemp(prefix=f"{model_type}-", dir=_ROOT.name)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def load(model_type="llama", **config):
    """Return a fresh `(model, tokenizer or processor)`, on the CPU."""
    path = checkpoint(model_type, **config)
    if model_type in VISION_MODELS:
        model = transformers.AutoModelForImageTextToText.from_pretrained(path)
        return model, transformers.AutoProcessor.from_pretrained(path)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    return model, transformers.PreTrainedTokenizerFast.from_pretrained(path)


def arguments(**overrides):
    """Training arguments for a quiet float32 run, on the GPU if there is one."""
    defaults = {
        "output_dir": tempfile.mkdtemp(dir=_ROOT.name),
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
    }
    return defaults | overrides


def image(width=56, height=56, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def user(content):
    return [{"role": "user", "content": content}]


def assistant(content):
    return [{"role": "assistant", "content": content}]


def chat_prompt(question):
    """What the chat template makes of one user turn, written out."""
    return f"<|im_start|>user\n{question}{EOS}\n<|im_start|>assistant\n"


def token_logps(model, inputs, count, temperature=1.0):
    """Log-probabilities of the last `count` tokens of one unpadded row, from the model's full logits."""
    inputs = {key: torch.as_tensor(value).to(model.device) for key, value in inputs.items()}
    logits = model(**inputs).logits[0, :-1].float() / temperature
    logps = logits.log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
    return logps[len(logps) - min(count, len(logps)) :]


def text_logp(model, processor, prompt, completion, **media):
    """Log-probability of the text `completion` after the text `prompt`, with its `images` or `videos`."""
    count = len(processor(text=[completion], add_special_tokens=False)["input_ids"][0])
    add_bos = not prompt.startswith("<|im_start|>")
    inputs = processor(text=[prompt + completion], return_tensors="pt", add_special_tokens=add_bos, **media)
    with torch.no_grad():
        return token_logps(model, inputs, count).sum().item()


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


if "RANK" in os.environ:  # gloo's threads abort the process if they free a tensor while Python shuts down
    atexit.register(time.sleep, 0.2)


def path_with(folder):
    """A `PYTHONPATH` that has `folder` first."""
    return os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])


def run_two_processes(file, *args):
    """Run the test module in `file` as a script, in two CPU processes."""
    module = ".".join(Path(file).with_suffix("").parts[-3:])
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [*launch, "-m", module, *map(str, args)],
        cwd=Path(__file__).absolute().parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout
