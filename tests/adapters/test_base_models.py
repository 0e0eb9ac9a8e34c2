"""Whatever a stage saves or merges loads as the model that was trained, and stops where it was taught to."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.tiny_checkpoints import EOS, assistant, checkpoint, load, logged, user
from tests.support.tiny_families import merging_tokenizer, template
from tests.support.trainers import build
from trl import get_training_chat_template
from trl.cli import main


peft = pytest.importorskip("peft")

CHAT = {"prompt": user("Hi"), "completion": assistant("ok")}
PAIR = {"prompt": user("Hi"), "chosen": assistant("ok"), "rejected": assistant("no!")}
ROWS = {"sft": CHAT, "dpo": PAIR, "kto": PAIR, "reward": PAIR}
END = 3  # the id of the end of turn


def base_model(folder, is_tied, dead=None):
    """A model whose EOS is not the end of turn."""
    model, tokenizer = load(tie_word_embeddings=is_tied)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if dead else ():
        layer.weight.data[[END, 20, 21]] = layer.weight.data[20].clone() * (dead == "twin")
    tokenizer.eos_token = "<pad>"
    model.config.eos_token_id = model.generation_config.eos_token_id = 0
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return str(folder)


def logits(model):
    size = model.config.vocab_size
    with torch.no_grad():
        return model.eval()(
            input_ids=torch.tensor([[2, 30, END, 40, size - 1, size - 2]], device=model.device)
        ).logits.cpu()


def with_peft_alone(base, folder):
    model, size = AutoModelForCausalLM.from_pretrained(base), len(AutoTokenizer.from_pretrained(folder))
    model.resize_token_embeddings(size)
    return peft.PeftModel.from_pretrained(model, folder)


def merged(folder):
    assert main(["merge", "--model_name_or_path", folder, "--output_dir", f"{folder}-merged"]) == 0
    return AutoModelForCausalLM.from_pretrained(f"{folder}-merged")


def lora(rng):
    options = {"r": rng.choice([1, 2, 4]), "lora_alpha": rng.choice([2, 16]), "use_rslora": rng.random() < 0.3}
    options["target_modules"] = rng.choice([["q_proj"], ["v_proj", "up_proj"], "all-linear"])
    extras = [{}, {}, {"modules_to_save": ["norm"]}, {"trainable_token_indices": [30, rng.randrange(31, 50)]}]
    extras += [{"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 5}}]
    return peft.LoraConfig(**options, **rng.choice(extras))


@pytest.mark.parametrize("seed", range(16))
def test_any_chain_loads_as_it_was_trained(seed, tmp_path):
    rng = random.Random(seed)
    base = folder = base_model(tmp_path / "base", seed % 2 == 0, rng.choice([None, "twin", "zero"]))
    new_tokens = [{}, {"special_tokens": ["<a>", "<b>"]}, {"chat_template_path": str(tmp_path / "source")}][seed % 3]
    source = load()[1]
    source.add_tokens(["<c>"]), source.save_pretrained(tmp_path / "source")
    expected = None
    for stage in range(rng.choice([2, 3])):
        name = rng.choice(["sft", "dpo", "kto"]) if stage else "sft"
        options = {"peft_config": lora(rng) if not stage or rng.random() < 0.7 else None} | (
            new_tokens if name == "sft" else {}
        )
        trainer = build(name, [ROWS[name]] * 2, folder, max_steps=2, learning_rate=0.02, **options)
        if expected is not None:
            torch.testing.assert_close(logits(trainer.model), expected, atol=1e-4, rtol=1e-4)
        trainer.train(), trainer.save_model()
        if name != "sft":
            assert logged(trainer, "loss")[0] == pytest.approx({"dpo": 0.6931, "kto": 0.5}[name], abs=1e-3)
        folder, expected = trainer.args.output_dir, logits(trainer.model)
        torch.testing.assert_close(logits(with_peft_alone(base, folder)), expected, atol=1e-4, rtol=1e-4)
        if stage and options["peft_config"]:
            saved = json.loads(Path(folder, "adapter_config.json").read_text())
            assert not saved["rank_pattern"] and not saved["alpha_pattern"]
    model = merged(folder)
    torch.testing.assert_close(logits(model), expected, atol=1e-3, rtol=1e-3)
    assert END in torch.tensor(model.generation_config.eos_token_id)


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("dead", ["twin", "zero"])
def test_a_base_model_learns_to_stop(is_tied, dead, tmp_path, caplog):
    config = peft.LoraConfig(target_modules="all-linear")
    trainer = build(
        "sft", [CHAT], base_model(tmp_path, is_tied, dead), peft_config=config, max_steps=40, learning_rate=0.03
    )
    assert f"never learnt {EOS}" in caplog.text and config.trainable_token_indices is None
    trainer.train(), trainer.save_model()
    inputs = trainer.processing_class.apply_chat_template(
        user("Hi"), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    output = merged(trainer.args.output_dir).generate(**inputs, max_new_tokens=9)
    assert trainer.processing_class.decode(output[0, inputs["input_ids"].size(1) :]) == f"ok{EOS}"


@pytest.mark.parametrize("name", ["sft", "dpo", "kto"])
@pytest.mark.parametrize("dead", [None, "twin"])
def test_only_a_model_with_such_tokens_gets_trainable_rows(name, dead, tmp_path):
    trainer = build(name, [ROWS[name]] * 2, base_model(tmp_path, False, dead), peft_config=peft.LoraConfig())
    expected = {"embed_tokens": [END], "lm_head": [END]} if dead else None
    assert trainer.model.active_peft_config.trainable_token_indices == expected
    assert trainer.model.generation_config.eos_token_id == [0, END]


def test_a_token_that_the_head_tells_apart_is_learnt(tmp_path, caplog):
    """SmolVLM-Instruct writes `<end_of_utterance>`, whose embedding resembles those of unused tokens."""
    model, tokenizer = load(tie_word_embeddings=False)
    embedding = model.get_input_embeddings().weight.data
    embedding[[END, 20, 21]] = embedding[20].clone()
    trainer = build("sft", [CHAT], model, processing_class=tokenizer, peft_config=peft.LoraConfig())
    assert trainer.model.active_peft_config.trainable_token_indices is None
    assert "never learnt" not in caplog.text


@pytest.mark.parametrize("size", [2, 600])
@pytest.mark.parametrize("is_preferred", [False, True])
@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_stray_token_in_a_bad_sample_need_not_be_learnt(name, is_preferred, size):
    model, tokenizer = load()
    model.lm_head.weight.data[tokenizer.pad_token_id] = 0
    stray = assistant(f"so{tokenizer.pad_token}so")
    if name == "dpo":
        rows = [PAIR] * size
        rows[1] = PAIR | {"chosen" if is_preferred else "rejected": stray}
    else:
        rows = [CHAT | {"label": True}] * size
        rows[1] = CHAT | {"completion": stray, "label": is_preferred}
    trainer = build(name, rows, model, processing_class=tokenizer, peft_config=peft.LoraConfig())
    assert bool(trainer.model.active_peft_config.trainable_token_indices) == is_preferred


def test_tokens_that_were_added_by_hand():
    model, tokenizer = load()
    tokenizer.add_tokens(["<mine>"]), model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trainer = build("sft", [CHAT], model, processing_class=tokenizer, peft_config=peft.LoraConfig())
    assert trainer.model.active_peft_config.trainable_token_indices["lm_head"] == [len(tokenizer) - 1]


def test_a_jinja_template_with_tokens_of_its_own(tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|done|>{% endfor %}")
    options = {"chat_template_path": str(tmp_path / "t.jinja"), "peft_config": peft.LoraConfig()}
    rows = [{"messages": user("Hi") + assistant("ok")}]
    assert "special_tokens" in build("sft", rows, **options).check_labels().errors[0].message
    trainer = build("sft", rows, special_tokens=["<|done|>"], **options)
    assert not trainer.check_labels().findings
    assert trainer.train_dataset[0]["input_ids"][-1] in trainer.model.generation_config.eos_token_id


@pytest.mark.parametrize("name", [*ROWS, "grpo"])
def test_a_model_with_no_template(name):
    tokenizer = load()[1]
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="Row 0 .*`chat_template_path`"):
        build(name, [ROWS.get(name, CHAT)] * 2, processing_class=tokenizer)


@pytest.mark.parametrize("tying", [False, True])
def test_a_stack_keeps_whole_modules_and_holds_them_fixed(tying, tmp_path):
    base = base_model(tmp_path, True)
    first = peft.LoraConfig(
        modules_to_save=["embed_tokens", "lm_head", "norm"], ensure_weight_tying=tying, revision="v1"
    )
    trainer = build("sft", [CHAT], base, peft_config=first, max_steps=2, learning_rate=0.05)
    trainer.train(), trainer.save_model()
    second = build(
        "dpo", [PAIR], trainer.args.output_dir, peft_config=peft.LoraConfig(r=2), max_steps=3, learning_rate=0.05
    )
    torch.testing.assert_close(logits(second.model), logits(trainer.model))
    before = {name: weight.clone() for name, weight in second.model.named_parameters()}
    second.train(), second.save_model()
    assert all("lora_" in name for name, weight in second.model.named_parameters() if not weight.equal(before[name]))
    for loaded in (with_peft_alone(base, second.args.output_dir), merged(second.args.output_dir)):
        torch.testing.assert_close(logits(loaded), logits(second.model), atol=1e-3, rtol=1e-3)
    assert peft.PeftConfig.from_pretrained(second.args.output_dir).revision == "v1"


def test_a_stack_trains_only_its_own_tokens(tmp_path):
    first = build("sft", [CHAT], peft_config=peft.LoraConfig(trainable_token_indices=[2]), max_steps=1)
    first.train(), first.save_model()
    second = build(
        "sft", [CHAT], first.args.output_dir, peft_config=peft.LoraConfig(trainable_token_indices=[END]), max_steps=2
    )
    before = second.model.get_input_embeddings().weight.detach().clone()
    second.train()
    assert (second.model.get_input_embeddings().weight != before).any(1).nonzero().tolist() == [[END]]


@pytest.mark.parametrize(
    "field, value", [("lora_bias", True), ("bias", "all"), ("init_lora_weights", "loftq"), ("from_the_future", 1)]
)
def test_a_field_that_is_not_carried_is_refused(field, value):
    import dataclasses

    config = dataclasses.make_dataclass("Later", [("from_the_future", int, 0)], bases=(peft.LoraConfig,))()
    setattr(config, field, value)
    with pytest.raises(ValueError, match=f"`{field}={value!r}`"):
        build("sft", [CHAT], peft.get_peft_model(load()[0], peft.LoraConfig()), peft_config=config)


def test_all_linear_on_a_mixture_of_experts():
    model = peft.get_peft_model(load("mixtral")[0], peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="only two plain LoRAs.*`target_parameters.*trl merge"):
        build("sft", [CHAT], model, peft_config=peft.LoraConfig(target_modules="all-linear"))


def test_merging_a_lora_on_a_tied_embedding(tmp_path):
    config = peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False)
    model = peft.get_peft_model(load(tie_word_embeddings=True)[0], config)
    model.save_pretrained(tmp_path / "a")
    torch.testing.assert_close(logits(merged(str(tmp_path / "a"))), logits(model), atol=1e-3, rtol=1e-3)


def test_merging_into_a_quantized_base(tmp_path, monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
    AutoModelForCausalLM.from_pretrained(checkpoint(), quantization_config=quantization).save_pretrained(
        tmp_path / "base"
    )
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"), peft.LoraConfig(init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "a")
    torch.testing.assert_close(logits(merged(str(tmp_path / "a"))), logits(model), atol=1e-2, rtol=1e-2)


def test_a_merge_that_goes_wrong_leaves_nothing(tmp_path, monkeypatch, capsys):
    peft.get_peft_model(load()[0], peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path / "a")
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *args, **kwargs: None)
    assert main(["merge", "--model_name_or_path", str(tmp_path / "a"), "--output_dir", str(tmp_path / "b")]) == 1
    assert "other logits" in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["a"]


def test_the_token_reaches_a_gated_base(tmp_path, monkeypatch):
    model = peft.get_peft_model(load()[0], peft.LoraConfig())
    model.peft_config["default"].base_model_name_or_path = "gated/base"
    model.save_pretrained(tmp_path / "a", save_embedding_layers=False)
    real = transformers.utils.hub.cached_files

    def gated(path_or_repo_id, *args, **kwargs):
        path = path_or_repo_id
        if str(path) == "gated/base" and kwargs.get("token") != "secret":
            raise OSError("gated")
        return real(checkpoint() if str(path) == "gated/base" else path, *args, **kwargs)

    monkeypatch.setattr(transformers.utils.hub, "cached_files", gated)
    command = ["merge", "--model_name_or_path", str(tmp_path / "a"), "--output_dir", str(tmp_path / "b")]
    assert main(command) == 1 and main([*command, "--token", "secret"]) == 0


def test_a_folder_never_holds_a_model_and_an_adapter(tmp_path):
    base, adapter = base_model(tmp_path / "base", False), tmp_path / "adapter"
    peft.get_peft_model(load()[0], peft.LoraConfig()).save_pretrained(adapter)
    for options in ({"output_dir": base, "peft_config": peft.LoraConfig()}, {"output_dir": str(adapter)}):
        with pytest.raises(ValueError, match="another `output_dir`"):
            build("sft", [CHAT], base, save_strategy="steps", **options).train()
    load()[0].save_pretrained(adapter)
    with pytest.raises(ValueError, match="holds both a model .* and an adapter"):
        build("sft", [CHAT], str(adapter))


def test_a_reward_model_is_saved_with_the_template_that_it_trained_with():
    from tests.support.tiny_families import merging_tokenizer, template

    row = PAIR | {"chosen": assistant("<think>\nWell.\n</think>\n\nok")}
    trainer = build(
        "reward",
        [row],
        checkpoint(vocab_size=512),
        processing_class=merging_tokenizer(template("deepseek_r1_distill")),
    )
    trainer.save_model()
    ids = AutoTokenizer.from_pretrained(trainer.args.output_dir).apply_chat_template(
        row["prompt"] + row["chosen"], return_dict=False
    )
    assert ids == trainer.train_dataset[0]["chosen_ids"] and "Well." in trainer.processing_class.decode(ids)


def test_the_remedy_for_a_template_without_a_stop_token_works_in_dpo():
    tokenizer = merging_tokenizer(template("glm4moe"), "<|endoftext|>")

    def findings():
        return build("dpo", [PAIR] * 2, checkpoint(vocab_size=512), processing_class=tokenizer).check_labels().findings

    (finding,) = findings()
    assert finding.code == "eos_not_trained" and "trl.get_training_chat_template(tokenizer)" in finding.message
    tokenizer.chat_template = get_training_chat_template(tokenizer)
    assert findings() == []
