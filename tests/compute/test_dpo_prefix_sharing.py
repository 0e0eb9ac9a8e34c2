import random

import pytest
import torch
import transformers
from transformers import AutoConfig

from tests.support.shared_pairs import (
    DELTA_NET,
    MODELS,
    ROWS,
    assert_equals_plain_model,
    first_batch,
    rows_of,
    trainer_for,
    tried,
)
from tests.support.tiny_checkpoints import (
    EOS,
    IMAGE,
    VIDEO,
    VISION_MODELS,
    assistant,
    chat_prompt,
    checkpoint,
    image,
    load,
    run_two_processes,
    text_logp,
    user,
)
from tests.support.tiny_families import family_checkpoint
from trl.fork.compute.sharing.support import set_prefix_sharing


SKIP = {"dataset_kwargs": {"skip_prepare_dataset": True}}
LOSSES = ["sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"]
LOSSES += ["apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"]


def assert_same_training(*args, **kwargs):
    shared, default = (trainer_for(*args, prefix_sharing=sharing, **kwargs) for sharing in (True, False))
    heights = []
    tried(shared).model.get_input_embeddings().register_forward_pre_hook(
        lambda module, args: heights.append(len(args[0]))
    )
    for trainer in (shared, default):
        trainer.train()
        trainer.evaluate()
    for ours, theirs in zip(shared.state.log_history, default.state.log_history, strict=True):
        keys = [
            key
            for key in theirs
            if not any(word in key for word in ("runtime", "second", "time", "flos", "accuracies"))
        ]
        assert {key: ours[key] for key in keys} == pytest.approx(
            {key: theirs[key] for key in keys}, abs=2e-3, rel=2e-3
        )
    for ours, theirs in zip(shared.model.parameters(), default.model.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    return set(heights)


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize("bf16", [False, True])
def test_architectures(model_type, bf16):
    attention = {"attn_implementation": "eager"} if model_type == "gemma2" else {}
    path, (plain, tokenizer) = checkpoint(model_type, **MODELS[model_type]), load(model_type, **MODELS[model_type])
    plain.set_attn_implementation("eager")
    options = {"loss_type": "sft", "bf16": bf16, "model_init_kwargs": attention}
    trainer = trainer_for(model=path, processing_class=tokenizer, **options)
    assert_equals_plain_model(trainer, plain, ROWS, tolerance=0.1 if bf16 else 1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_any_lengths(seed):
    rng = random.Random(seed)
    lengths = [
        [rng.choice(choices) for choices in ([0, 0, 1, 2, 15], [1, 1, 2, 11], [1, 1, 3, 14])]
        for _ in range(rng.randint(0, 5))
    ]
    rows = rows_of([(3, 2, 1), *lengths], seed, tokens=[10, 11])  # with two tokens, answers often start alike
    assert_equals_plain_model(trainer_for(rows, loss_type="sft"), load()[0], rows)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": LOSSES, "label_smoothing": 0.1},
        {"ld_alpha": 0.3, "use_weighting": True, "f_divergence_type": "js_divergence"},
        {"max_length": 14, "gradient_accumulation_steps": 2, "pad_to_multiple_of": 8},
        {"max_length": 8, "truncation_mode": "keep_end", "gradient_checkpointing": False},
        {"precompute_ref_log_probs": True, "ld_alpha": 0.5, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(options):
    assert assert_same_training(**options) == {1}


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_a_routers_loss_and_attention_sinks(model_type):
    path = checkpoint(model_type, num_local_experts=4, num_experts_per_tok=2, head_dim=8, sliding_window=5)
    options = {"processing_class": load()[1], "router_aux_loss_coef": 0.5}
    assert assert_same_training(model=path, **options) == {1}


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3", "smolvlm"])
def test_images_in_other_families(family):
    media = [[image(96, 64), image(64, 64, 1)], [], [image(64, 64, 2)], [image(64, 64, 2)]]
    answers = {"chosen": assistant("A cat."), "rejected": assistant("It is a dog.")}
    rows = [{"prompt": user("What" + "?" * index), "images": item} | answers for index, item in enumerate(media)]
    assert assert_same_training(rows, family_checkpoint(family), per_device_train_batch_size=4) == {1}


EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


@pytest.mark.parametrize(
    "model_type, config", [("qwen3_5_text", {}), ("qwen3_5_moe_text", EXPERTS), ("qwen3_next", EXPERTS)]
)
def test_recurrent_layers(model_type, config):
    rows = [*ROWS, ROWS[0] | {"prompt_ids": ROWS[0]["prompt_ids"][:7] + [9]}]
    plain, tokenizer = load(model_type, **DELTA_NET, **config)
    options = {"processing_class": tokenizer, "loss_type": "sft", "router_aux_loss_coef": 0.0}
    trainer, shapes = trainer_for(rows, checkpoint(model_type, **DELTA_NET, **config), **options), set()
    projection = tried(trainer).model.model.layers[0].linear_attn.out_proj
    projection.register_forward_pre_hook(lambda module, args: shapes.add(args[0].shape[:2]))
    assert_equals_plain_model(trainer, plain, rows)
    sequences = [row["prompt_ids"] + row[key] for row in rows for key in ("chosen_ids", "rejected_ids")]
    assert shapes == {(1, len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}))}


def test_recurrent_layers_under_lora():
    peft_config = pytest.importorskip("peft").LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    options = {"peft_config": peft_config, "processing_class": load()[1]}
    assert assert_same_training(model=checkpoint("qwen3_5_text", **DELTA_NET), **options) == {1}


def test_a_batch_that_rescales_its_rotary_positions_runs_as_it_is():
    config = transformers.AutoConfig.from_pretrained(checkpoint()).to_dict() | {"max_position_embeddings": 16}
    config.pop("rope_parameters", None)
    config["rope_scaling"] = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    options = {"config": transformers.LlamaConfig(**config)}
    assert assert_same_training(model_init_kwargs=options, max_length=None) == {4, 8}


def test_learned_positions_count_the_padding_on_the_left():
    trainer = trainer_for()
    config = transformers.GPT2Config(vocab_size=300, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
    model = transformers.GPT2LMHeadModel(config).eval()
    ids = torch.tensor([[0, 0, 0, 11, 12], [11, 12, 13, 14, 15]])
    expected = model(ids, attention_mask=ids != 0, use_cache=False).logits[ids != 0]
    set_prefix_sharing(trainer, [model], True)
    torch.testing.assert_close(model(ids, attention_mask=ids != 0, use_cache=False).logits[ids != 0], expected)


def test_an_adapter_with_virtual_tokens_is_refused():
    peft_config = pytest.importorskip("peft").PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="would not be exact.*adds or looks for tokens"):
        trainer_for(peft_config=peft_config)


def test_images_in_an_unknown_layout_are_refused():
    rows = [{"prompt": user("?"), "chosen": assistant("a"), "rejected": assistant("b"), "images": [image(64, 64)]}]
    with pytest.raises(ValueError, match="images can only be shared in"):
        trainer_for(rows, family_checkpoint("pixtral"), max_length=None)


def test_the_trial_leaves_quantized_layers_in_training_mode():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(), quantization_config=quantization)
    layer, modes = model.model.layers[0].mlp.up_proj, []
    layer.register_forward_pre_hook(lambda module, args: modes.append(module.training))
    peft_config = pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"])
    trainer_for(model=model, peft_config=peft_config).train()
    assert isinstance(layer, bitsandbytes.nn.Linear4bit) and set(modes) == {True}


def test_a_later_trainer_without_the_option_does_not_share():
    model, heights = trainer_for().model, []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, args: heights.append(len(args[0])))
    trainer_for(model=model, prefix_sharing=False).evaluate()
    assert set(heights) == {8}


def test_lora():
    peft_config = pytest.importorskip("peft").LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    assert assert_same_training(peft_config=peft_config) == {1}


@pytest.mark.parametrize("kind, height", [("left", 1), ("hole", 4), ("unknown input", 4)])
def test_a_custom_collators_batches(kind, height, caplog):
    def collator(rows):
        parts = [(row["prompt_ids"], row[key]) for key in ("chosen_ids", "rejected_ids") for row in rows]
        ids = torch.tensor([[0] * (30 - len(a + b)) + a + b for a, b in parts])
        completion = torch.tensor([[0] * (30 - len(b)) + [1] * len(b) for _, b in parts])
        if kind == "hole":
            ids[0, -2] = completion[0, -2] = 0
        extra = {"logits_to_keep": 0} if kind == "unknown input" else {}
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "completion_mask": completion, **extra}

    assert assert_same_training(data_collator=collator, per_device_eval_batch_size=2, **SKIP) == {height}
    assert ("`prefix_sharing` is skipped" in caplog.text) == (height > 1)


def test_a_prompt_is_run_once_without_padding():
    trainer, shapes = tried(trainer_for(ROWS[:1], pad_to_multiple_of=64)), []
    for model in (trainer.model, trainer.ref_model):
        model.model.layers[0].register_forward_pre_hook(lambda module, args: shapes.append(args[0].shape[:2]))
    trainer.evaluate()
    assert shapes == [(1, 12 + 3 + 7)] * 2


@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_images_are_encoded_once(model_type):
    frames = [image(seed=seed) for seed in range(4)]
    media = [{"images": [image(84, 56), image(seed=1)]}, {}, {"images": [image(seed=2)]}, {"videos": [frames]}]
    answers = {"chosen": assistant("cat"), "rejected": assistant("a dog")}
    rows = [{"prompt": user("?"), "images": None, "videos": None} | answers | item for item in media]
    assert assert_same_training(rows, checkpoint(model_type)) == {1}

    trainer, patches = trainer_for(rows, checkpoint(model_type)), []
    trainer.model.model.visual.patch_embed.register_forward_pre_hook(lambda module, args: patches.append(len(args[0])))
    actual = trainer.compute_ref_log_probs(trainer.model, first_batch(trainer))[1]
    prompts = [chat_prompt(text + "?") for text in (IMAGE * 2, "", IMAGE, VIDEO)]
    media[3]["video_metadata"] = [{"total_num_frames": 4, "fps": 2}]
    expected = [
        text_logp(*load(model_type), prompt, f"a dog{EOS}\n", **item)
        for prompt, item in zip(prompts, media, strict=True)
    ]
    assert actual.tolist() == pytest.approx(expected, abs=1e-2) and patches == [24 + 16 + 16, 32]


def test_different_pixels_behind_the_same_tokens_are_not_shared():
    model, processor = load("qwen2_vl")
    pictures = [image(), image()]
    pictures[1].paste(0, (20, 20, 30, 30))
    batch = processor(text=[IMAGE + "cat"] * 2, images=pictures, return_tensors="pt")
    batch = {**batch, "completion_mask": (torch.arange(9) >= 6).long().expand(2, -1)}
    trainer = trainer_for(model=checkpoint("qwen2_vl"))
    actual = torch.cat(trainer.compute_ref_log_probs(trainer.model, trainer._prepare_inputs(batch)))
    assert actual.tolist() == pytest.approx(
        [text_logp(model, processor, IMAGE, "cat", images=[item]) for item in pictures], abs=2e-3
    )


def test_generation_and_saving_are_unaffected(tmp_path):
    trainer = trainer_for(learning_rate=0.0)
    trainer.train()
    trainer.save_model(tmp_path)
    ids, plain = torch.tensor([[1, 20, 30]]), load()[0]
    assert (
        trainer.model.eval().generate(ids.to(trainer.model.device), max_new_tokens=5).tolist()
        == plain.generate(ids, max_new_tokens=5).tolist()
    )
    assert "shared" not in AutoConfig.from_pretrained(tmp_path).to_json_string(use_diff=False)


@pytest.mark.parametrize(
    "model_type, config, options, message",
    [
        ("lfm2", {"layer_types": ("conv", "full_attention")}, {}, "it has ..conv.. layers"),
        (
            "olmoe",
            {"num_experts": 2, "num_experts_per_tok": 1, "sliding_window": 64},
            {},
            "trial pair|fails on a packed row",
        ),
        ("bloom", {}, {}, "takes no `position_ids`"),
        ("llama", {}, {"neftune_noise_alpha": 5.0}, "NEFTune"),
    ],
)
def test_what_cannot_be_exact_is_refused(model_type, config, options, message):
    with pytest.raises(ValueError, match=f"would not be exact.*{message}"):
        options |= {"processing_class": load()[1]}
        trainer_for(model=checkpoint(model_type, **config), **options).train()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_uses_flash_attention_and_no_layer_waits_for_the_device():
    trainer = tried(trainer_for(bf16=True))
    layers = trainer.model.model.layers
    trainer.compute_ref_log_probs(trainer.model, first_batch(trainer))  # with the trial in bf16
    layers[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    layers[-1].register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.compute_ref_log_probs(trainer.model, first_batch(trainer))
    assert [event.name for event in profile.events()].count("aten::_flash_attention_forward") == len(layers)


def test_two_processes():
    run_two_processes(__file__)


if __name__ == "__main__":
    checkpoint()
    assert assert_same_training(ROWS * 2, gradient_accumulation_steps=2) == {1}
