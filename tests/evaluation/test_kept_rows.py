"""Under every chat template that trl ships, a row that `trl generate` keeps trains the tokens that were sampled."""

import json
from pathlib import Path

import pytest

from tests.support.scoring import saying
from tests.support.tiny_checkpoints import load, user
from tests.support.tiny_families import TEMPLATES, merging_tokenizer, template
from tests.support.trainers import build
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id
from trl.cli import main
from trl.data_files import load_data_file


QUESTION, ANSWER, THOUGHT = "Name a fruit:", "A cat.", "I think"
STOPS = {"laguna": "</assistant>", "llama3": "<|eot_id|>", "phi3": "<|end|>"}  # where it is not the last token
OF_PARTS = (
    "idefics2",
    "idefics3",
    "llava_next",
    "smolvlm",
    "smolvlm_v2",
)  # tests/data/test_images_as_meant.py has these
GENERATE = "generate --model_name_or_path model --dataset_name rows.jsonl --output_file out.jsonl --overwrite".split()
GENERATE += ["--prefix_sharing", "false"]  # which is tried out on each new model
TURNS = [
    {"content": ANSWER},
    {"content": ANSWER, "reasoning_content": THOUGHT, "reasoning": THOUGHT, "thinking": THOUGHT},
]


def what_the_model_would_write(tokenizer, stops):
    """What the template has after its prompt, up to the stop token: of an answer, and of one with reasoning."""
    prompt = tokenizer.apply_chat_template(user(QUESTION), tokenize=False, add_generation_prompt=True)
    turns = [[*user(QUESTION), {"role": "assistant"} | turn] for turn in TURNS]
    texts = [
        text.removeprefix(prompt)
        for text in tokenizer.apply_chat_template(turns, tokenize=False)
        if text.startswith(prompt)
    ]
    if not texts:  # it drops the reasoning that it has prompted for
        texts = [f"{THOUGHT}\n</think>\n\n" * prompt.rstrip().endswith("<think>") + ANSWER]
    for text in dict.fromkeys(texts):
        ids = tokenizer.encode(text, add_special_tokens=False)
        yield ids[: next((at + 1 for at, token in enumerate(ids) if token in stops), None)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_model(name):
    """Return its tokenizer, and the token that ends the template's turn, on which it stops."""
    end = next((token for start, token in STOPS.items() if name.startswith(start)), None)
    tokenizer = merging_tokenizer(template(name), special=[end])
    end = tokenizer.convert_tokens_to_ids(end) if end else get_chat_template_end_of_turn_token_id(tokenizer)
    model, _ = load(vocab_size=512)
    model.generation_config.eos_token_id = stop = end or tokenizer.eos_token_id
    model.save_pretrained("model"), tokenizer.save_pretrained("model")
    return tokenizer, stop


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "training" not in name and name not in OF_PARTS])
def test_a_kept_row_trains_the_tokens_that_were_sampled(name, monkeypatch):
    tokenizer, stop = save_model(name)
    Path("rows.jsonl").write_text(json.dumps({"question": QUESTION, "answer": ANSWER}))
    for sampled in what_the_model_would_write(tokenizer, [stop]):
        saying(monkeypatch, sampled)
        assert main([*GENERATE, "--reward_funcs", "exact_match", "--keep", "best"]) == 0
        assert json.loads(Path("out.jsonl").read_text())["completion_reward"] == 1
        (row,) = build("sft", load_data_file("out.jsonl"), "model", check_dataset_labels=False).train_dataset
        assert [label for label in row["labels"] if label != -100][: len(sampled)] == sampled


@pytest.mark.parametrize("name", ["gptoss", "mistral"])
def test_the_continuation_of_plain_text_is_not_taken_for_a_turn(name, monkeypatch):
    tokenizer, _ = save_model(name)
    Path("rows.jsonl").write_text(json.dumps({"prompt": "It is"}))
    saying(monkeypatch, tokenizer.encode(" a dog", add_special_tokens=False))
    assert main(GENERATE) == 0
    assert json.loads(Path("out.jsonl").read_text())["prediction"] == " a dog"
