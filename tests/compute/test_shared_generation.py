"""Under `prefix_sharing`, generation gives what the plain model gives, from each prefix and image once."""

import sys

import pytest
import torch
from datasets import Dataset
from transformers import GenerationConfig

from tests.support.shared_pairs import DELTA_NET, MODELS
from tests.support.tiny_checkpoints import checkpoint, image, load, user
from tests.support.tiny_families import load_family
from tests.support.trainers import build
from trl.fork.compute.sharing import decoding
from trl.fork.compute.sharing.decoding import shared_generation
from trl.fork.compute.sharing.support import set_prefix_sharing


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
START = "A start that all of them have. "
PROMPTS = [START + end for end in ("Why?", "Who is it?", "Why?", "", "Why?")] + ["Hi"]
OPTIONS = {"max_new_tokens": 8, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}


def share(model):
    """Return a list that gets the shape of each of the decoder's inputs, once the trial is over."""
    set_prefix_sharing(build("sft", [{"text": "a"}]), [model], True)
    generate(model, {"input_ids": torch.tensor([[20, 21]], device=model.device)}, max_new_tokens=1)
    shapes = []
    norm = next(module for path, module in model.get_decoder().named_modules() if path.endswith("0.input_layernorm"))
    norm.register_forward_pre_hook(lambda module, args: shapes.append(tuple(args[0].shape[:2])))
    return shapes


def generate(model, inputs, **options):
    config = GenerationConfig(**OPTIONS | options)
    torch.manual_seed(0)
    with shared_generation(model, config):
        return model.generate(**inputs, generation_config=config)


def compare(model, inputs, **options):
    model, inputs = model.to(DEVICE), inputs.to(DEVICE)
    expected = generate(model, inputs, **options)
    shapes = share(model)
    actual = generate(model, inputs, **options)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    if "eos_token_id" not in options:
        torch.testing.assert_close(actual.logits, expected.logits, atol=2e-3, rtol=1e-3)
    return shapes


def texts():
    return load()[1](PROMPTS, padding=True, padding_side="left", return_tensors="pt")


@pytest.mark.parametrize("model_type", [*MODELS, "gpt_oss"])
def test_architectures(model_type):
    config = MODELS.get(model_type, {"num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 5})
    model = load(model_type, **config)[0]
    model.set_attn_implementation("eager")
    distinct = len({prompt[: end + 1] for prompt in PROMPTS for end in range(len(prompt))}) + 1
    assert compare(model, texts())[0] == (1, distinct)


def with_large_biases(model_type, dtype, **config):
    """Real Qwen2 models have query and key biases in the hundreds, on the dimensions that rotate slowest."""
    model = load(model_type, attention_bias=True, **config)[0].to(DEVICE)
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.data.view(-1, layer.self_attn.head_dim)[:, -1] = 300
    model.set_attn_implementation("eager")
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "model_type, config",
    [
        ("qwen2", {}),
        ("gemma2", {"attn_logit_softcapping": 1e6}),
        ("gpt_oss", {"num_local_experts": 1, "num_experts_per_tok": 1}),
    ],
)
def test_half_precision_with_large_biases(model_type, config, dtype, monkeypatch):
    """Each kernel that we wrote, in training and in decoding, against the model's own attention in float32."""
    model = with_large_biases(model_type, dtype, **config)
    source = sys.modules[type(model).__module__]
    own = source.eager_attention_forward

    def in_float32(module, query, key, value, *args, **kwargs):
        return own(module, query.float(), key.float(), value.float(), *args, **kwargs)[0].to(dtype), None

    monkeypatch.setattr(source, "eager_attention_forward", in_float32)
    share(model)
    inputs = load()[1]([START + "Why?", START + "Who?"], return_tensors="pt").to(DEVICE)
    output = generate(model, inputs, max_new_tokens=4)
    expected = model(output.sequences).logits[:, -5:-1].float().log_softmax(-1)
    trained = model(output.sequences, torch.ones_like(output.sequences), use_cache=False).logits[:, -5:-1]
    for logits in (torch.stack(output.logits, dim=1), trained):
        assert (expected.exp() * (expected - logits.float().log_softmax(-1))).sum(-1).mean() < 5e-3


def test_a_window_that_the_new_tokens_pass():
    assert compare(load("mistral", sliding_window=5)[0], texts(), max_new_tokens=40, min_new_tokens=40)[0][0] == 1


def test_decoding_is_tried_in_each_precision(monkeypatch, caplog):
    attend = decoding.Cache.attend

    def wrong_in_half_precision(cache, module, heads):
        return attend(cache, module, heads) * (1 if heads.value.dtype == torch.float32 else -3)

    monkeypatch.setattr(decoding.Cache, "attend", wrong_in_half_precision)
    model = load()[0].to(DEVICE)
    share(model)
    assert "does not share" not in caplog.text
    with torch.autocast(DEVICE, torch.bfloat16):
        generate(model, texts().to(DEVICE))
    assert "Generation does not share prefixes, because a trial pair's hidden states differ" in caplog.text


def test_sampling_with_its_options():
    assert compare(load()[0], texts(), do_sample=True, top_k=9, temperature=1.3, repetition_penalty=1.2)[0][0] == 1


def test_finished_rows_leave():
    shapes = compare(load()[0], texts(), do_sample=True, eos_token_id=list(range(4, 70)))
    rows = [shape[0] for shape in shapes[1:]]
    assert rows == sorted(rows, reverse=True) and rows[-1] < len(PROMPTS) - 1


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "gemma3", "smolvlm"])
def test_each_image_is_encoded_once(family):
    model, processor = load(family) if family == "qwen2_vl" else load_family(family)
    chats = [
        user([{"type": "image", "image": image(64, 64, seed)}, {"type": "text", "text": text}])
        for seed, text in [(0, "Who?"), (1, "Who?"), (0, "Who?"), (0, "What is it?")]
    ]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
    inputs = processor.apply_chat_template(
        chats, processor_kwargs={"padding": True, "padding_side": "left"}, **options
    )
    pixels = []
    patches = next(module for module in model.modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d))
    patches.register_forward_pre_hook(lambda module, args: pixels.append(args[0].numel()))
    assert compare(model, inputs)[0][0] == 1
    assert pixels[0] == 2 * pixels[1]


@pytest.mark.parametrize(
    "model_type, config, options, cause",
    [
        ("qwen3_5_text", DELTA_NET, {}, "recurrent layers"),
        ("llama", {}, {"num_beams": 2}, "not plain sampling"),
        ("llama", {}, {"cache_implementation": "static"}, "cache_implementation"),
    ],
)
def test_what_cannot_share_falls_back_with_one_warning(model_type, config, options, cause, caplog):
    model = load(model_type, **config)[0]
    assert compare(model, texts(), **options)[0][0] >= len(PROMPTS)
    generate(model, texts().to(DEVICE), **options)
    assert caplog.text.count("Generation does not share") == 1 and cause in caplog.text


@pytest.mark.parametrize("name", ["grpo", "rloo", "sft", "ppo"])
def test_trainers(name):
    rows = [{"prompt": prompt} | ({"completion": " a"} if name == "sft" else {}) for prompt in PROMPTS[:4]]
    options = {"predict_with_generate": True, "generation_kwargs": {"max_new_tokens": 3}} if name == "sft" else {}
    options |= {"eval_dataset": Dataset.from_list(rows), "prefix_sharing": True}
    trainer, shapes = build(name, rows, checkpoint(), **options), []
    model = getattr(trainer, "policy_model", trainer.model)
    model.model.norm.register_forward_pre_hook(lambda module, args: shapes.append(args[0].shape[:2]))
    trainer.evaluate()
    shapes.clear()  # of the trials
    trainer.evaluate()
    assert any(length == 1 for _, length in shapes)
    assert all(rows == 1 for rows, length in shapes if length > len(START))


def test_bf16():
    model, inputs = load()[0].to(DEVICE, torch.bfloat16), texts().to(DEVICE)
    share(model)
    output = generate(model, inputs, do_sample=True)
    plain = load()[0]
    for row, length in enumerate(inputs["attention_mask"].sum(1).tolist()):
        expected = plain(output.sequences[None, row, -length - 8 : -1].cpu()).logits[0, -8:]
        actual = torch.stack([step[row].cpu() for step in output.logits])
        assert (actual - expected).norm() < 0.05 * expected.norm()
