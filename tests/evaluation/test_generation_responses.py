"""Generation in DPO, scores that set reasoning aside, and one prompt for every use of a row."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from datasets import Dataset

import trl
from tests.support.tiny_checkpoints import (
    arguments,
    assistant,
    chat_prompt,
    checkpoint,
    image,
    load,
    user,
)
from tests.support.tiny_families import TEMPLATES, family_checkpoint, load_family, merging_tokenizer, template
from tests.support.trainers import build
from trl.chat_template_utils import add_response_schema
from trl.fork.evaluation.responses import ResponseParser
from trl.fork.tokens.render import Renderer


CALL = {"type": "function", "function": {"name": "dim", "arguments": {"room": "hall", "level": 3}}}


def trainer_for(name, rows, model=None, tokenizer=None, **kwargs):
    dataset = Dataset.from_list(rows, on_mixed_types="use_json")
    options = {"predict_with_generate": True, "generation_kwargs": {"max_new_tokens": 4}, "max_length": None}
    return build(name, dataset, model, processing_class=tokenizer, eval_dataset=dataset, **options | kwargs)


def written(trainer):
    text = Path(trainer.args.output_dir, "generations/eval-step-0.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


def test_dpo_generates_and_scores_against_the_chosen_answer():
    model, tokenizer = load()
    inputs = tokenizer(chat_prompt("Why?"), add_special_tokens=False, return_tensors="pt")
    said = tokenizer.decode(model.generate(**inputs, max_new_tokens=4)[0, -4:], skip_special_tokens=True)
    rows = [{"question": "Why?", "chosen": answer, "rejected": "No."} for answer in (said, "Other.")]
    trainer = trainer_for("DPO", rows)
    metrics = trainer.evaluate()
    assert [(line["prediction"], line["reference"]) for line in written(trainer)] == [(said, said), (said, "Other.")]
    assert metrics["eval_exact_match"] == 0.5
    assert metrics["eval_loss"] == trainer_for("DPO", rows, predict_with_generate=False).evaluate()["eval_loss"]


def saying(response, answer, name="qwen3"):
    """Evaluate a model whose decoding is forced to `response`."""
    tokenizer = merging_tokenizer(template(name), "<|im_end|>", None)
    ids = tokenizer.encode(response + "<|im_end|>")
    rows = [{"prompt": user("?"), "completion": [{"role": "assistant", **answer}]}]
    trainer = trainer_for(
        "SFT", rows, checkpoint(vocab_size=512), tokenizer, generation_kwargs={"max_new_tokens": 200}
    )
    steps = iter(ids)
    trainer.model.generation_config.eos_token_id = tokenizer.eos_token_id
    trainer.model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(steps), device=logits.device), 1e4)
    )
    return trainer.evaluate()["eval_exact_match"], written(trainer)[0]


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
@pytest.mark.parametrize("answer", [{"content": "Oak."}, {"content": "<think>\nOther.\n</think>\n\nOak."}])
def test_reasoning_is_kept_and_not_scored(answer, name):
    score, line = saying("<think>\nLet me see.\n</think>\n\nOak.", answer, name)
    assert (score, line["prediction"], line["reference"], line["reasoning"].strip()) == (
        1,
        "Oak.",
        "Oak.",
        "Let me see.",
    )


@pytest.mark.parametrize("name, level, expected", [("dim", 3, 1), ("dim", 4, 0), ("lamp", 3, 0)])
def test_a_tool_call_is_compared_by_name_and_arguments(name, level, expected):
    response = f'<tool_call>\n{{"name":"{name}","arguments":{{"level":{level},"room":"hall"}}}}\n</tool_call>'
    assert saying(response, {"content": "", "tool_calls": [CALL]})[0] == expected


def test_options_without_effect_are_named(caplog):
    rows = [{"prompt": "a", "completion": "b"}]
    trainer_for("SFT", rows, predict_with_generate=False, generation_kwargs=None, generation_metrics=["chrf"])
    assert "['generation_metrics'] will have no effect" in caplog.text
    args = trl.SFTConfig(**arguments(predict_with_generate=True))
    trl.SFTTrainer(checkpoint(), args, train_dataset=Dataset.from_list(rows))
    assert "there is no eval dataset" in caplog.text


def random_case(seed):
    """A conversation in trl's format, and the same one in a layout drawn at random."""
    rng = random.Random(seed)
    words = ["A cat.", "plum, leek", " é", "你好", "it is\n\nblue", '"x"', "{}"]
    roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randrange(3) + ["user"]
    prompt = [{"role": role, "content": " ".join(rng.choices(words, k=2))} for role in roles]
    extra = {"chat_template_kwargs": {"enable_thinking": False, "date_string": "1 May"}} if rng.randrange(2) else {}
    schema = {"name": "dim", "description": "Dim.", "parameters": {"type": "object", "properties": {}}}
    extra |= {"tools": json.dumps([{"type": "function", "function": schema}])} if rng.randrange(2) else {}
    if rng.randrange(2):
        return prompt, extra, {"prompt": prompt, "chosen": assistant("Yes."), "rejected": assistant("No.")} | extra
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    turns = [{"from": names[turn["role"]], "value": turn["content"]} for turn in prompt]
    answers = {"chosen": {"from": "gpt", "value": "Yes."}, "rejected": {"from": "gpt", "value": "No."}}
    return prompt, extra, {"conversations": turns} | answers | extra


@pytest.mark.parametrize("seed", range(16))
def test_a_row_has_one_prompt_in_training_generation_reward_and_the_check(seed):
    prompt, extra, pair = random_case(seed)
    single = {key: value for key, value in pair.items() if key not in ("chosen", "rejected")}
    single |= (
        {"conversations": [*pair["conversations"], pair["chosen"]]}
        if "conversations" in pair
        else {"completion": pair["chosen"]}
    )
    kwargs = {"tools": json.loads(extra.get("tools", "null")), **extra.get("chat_template_kwargs", {})}
    name = ["qwen2_5", "llama3_1", "gemma3", "qwen3", "phi4_mini", "smollm2", "qwen3_vl", "llava_next"][seed % 8]
    is_vision = name in ("qwen3_vl", "llava_next")
    model = family_checkpoint(name) if is_vision else checkpoint(vocab_size=512)
    processor = load_family(name)[1] if is_vision else merging_tokenizer(template(name))
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in prompt]
    expected = processor.apply_chat_template(
        parts if is_vision else prompt, add_generation_prompt=True, tokenize=True, return_dict=True, **kwargs
    )["input_ids"]
    expected = expected[0] if is_vision else expected

    seen = {}
    for trainer_name, row in [("SFT", single), ("DPO", pair)] + [("Reward", pair)] * (not is_vision):
        rows = [row | {"image": None}, row | {"image": image()}] if is_vision else [row]
        generates = trainer_name != "Reward"
        options = {"include_for_metrics": ["inputs"]} if generates else {}
        if generates:
            trainer = trainer_for(trainer_name, rows, model, processor, **options)
            trainer.compute_metrics = lambda output, key=trainer_name: (
                seen.update({f"{key} generation": output.inputs[0]}) or {}
            )
            trainer.evaluate()
        else:
            args = trl.RewardConfig(**arguments(max_length=None))
            trainer = trl.RewardTrainer(model, args, train_dataset=Dataset.from_list(rows), processing_class=processor)
        seen[f"{trainer_name} training"] = next(iter(trainer.get_eval_dataloader(trainer.train_dataset)))["input_ids"][
            0
        ].tolist()
        seen[f"{trainer_name} check"] = trainer.check_labels().sample.input_ids
    assert {key: list(ids[: len(expected)]) for key, ids in seen.items()} == dict.fromkeys(seen, expected)
    assert len(seen) == (6 if is_vision else 8)


def test_every_shipped_template_has_its_calls_read_back():
    unread = []
    for name in (name for name in TEMPLATES if "_training" not in name):
        tokenizer = merging_tokenizer(template(name))
        renderer = Renderer(tokenizer)
        parser = ResponseParser(renderer)
        with suppress(ValueError):
            unread += [name] * (bool(add_response_schema(tokenizer)) and not parser.reads_calls)
    assert unread == ["deepseek_r1_distill"]  # whose format has no calls
