"""One file gives every training command the same prompt, and splitting and grouping agree on what a prompt is."""

import importlib
import json

import pytest
import torch
import transformers

from tests.support.tiny_checkpoints import assistant, checkpoint, user
from tests.support.tiny_families import merging_tokenizer, template
from tests.support.trainers import build
from trl.fork.data.layouts.reader import Reader
from trl.fork.data.sources.draw import Draw
from trl.fork.data.sources.mixture import mix
from trl.fork.data.sources.sources import Entry, Loading
from trl.fork.data.task import Task


CALL = {"type": "function", "function": {"name": "lamp", "arguments": '{"room": "hall"}'}}
PROMPT = [
    *user("Light it."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "ok"},
]
TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": {"type": "object"}}}]
ANSWERS = {"completion": assistant("Done."), "chosen": assistant("Done."), "rejected": assistant("No.")}


class Seen(Exception):
    pass


@pytest.mark.parametrize("command", ["sft", "dpo", "reward", "kto", "grpo", "rloo", "ppo"])
def test_the_same_prompt_tokens(command, tmp_path, monkeypatch):
    tokenizer = merging_tokenizer(template("qwen2_5"), eos="<|im_end|>")
    tokenizer.save_pretrained(tmp_path / "model")
    transformers.AutoModelForCausalLM.from_pretrained(checkpoint(vocab_size=512)).save_pretrained(tmp_path / "model")
    row = {"system": "Be brief.", "prompt": PROMPT, "tools": TOOLS, **ANSWERS}
    (tmp_path / "rows.jsonl").write_text((json.dumps(row) + "\n") * 8)

    def forward(self, ids):
        raise Seen(ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", forward)
    flags = f"--model_name_or_path {tmp_path}/model --dataset_name {tmp_path}/rows.jsonl --output_dir {tmp_path}/out"
    flags += " --bf16 false --report_to none" + " --reward_funcs think_format_reward" * (
        command in ("grpo", "rloo", "ppo")
    )
    script = importlib.import_module(f"trl.scripts.{command}")
    with pytest.raises(Seen) as seen:
        script.main(*script.make_parser().parse_args_and_config(flags.split()))

    parsed = json.loads(json.dumps(PROMPT).replace(json.dumps(CALL["function"]["arguments"]), '{"room": "hall"}'))
    turns = [{"role": "system", "content": "Be brief."}, *parsed]
    expected = tokenizer.apply_chat_template(turns, TOOLS, add_generation_prompt=True, return_dict=False)
    ids = [token for token in seen.value.args[0][0].tolist() if token != tokenizer.pad_token_id]
    assert ids[: len(expected)] == expected


@pytest.mark.parametrize("is_chat", [False, True])
def test_implicit_pairs_of_one_prompt_stay_together(is_chat, write):
    def whole(question, answer):
        return user(question) + assistant(answer) if is_chat else f"{question} {answer}"

    answers = [("Yes it is", "No"), ("Yes a", "Yes b"), ("Maybe so", "Maybe not"), ("A", "B")]
    rows = [
        {"chosen": whole(f"Q{n}?", a), "rejected": whole(f"Q{n}?", b), "n": n} for a, b in answers for n in range(3)
    ]
    trainer = build("dpo", rows, group_by_prefix=True)
    assert trainer._get_train_sampler().groups == [list(range(n, 12, 3)) for n in range(3)]
    entry = Entry(write("pairs.jsonl", "\n".join(map(json.dumps, rows))))
    mixed = mix([entry], Loading(Reader(Task.DPO), draw=Draw(test_size=2)))
    assert len(mixed.held_out["train"]) == 4 and set(mixed.train["n"]).isdisjoint(mixed.held_out["train"]["n"])
