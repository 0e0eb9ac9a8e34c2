"""Under every chat template that trl ships, a row that `trl generate` keeps trains the tokens that were sampled."""

import json
from pathlib import Path

import pytest
import torch
from transformers import GenerationMixin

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


@pytest.mark.parametrize("name", [name for name in TEMPLATES if "training" not in name and name not in OF_PARTS])
def test_a_kept_row_trains_the_tokens_that_were_sampled(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    end = next((token for start, token in STOPS.items() if name.startswith(start)), None)
    tokenizer = merging_tokenizer(template(name), special=[end])
    model, _ = load(vocab_size=512)
    end = tokenizer.convert_tokens_to_ids(end) if end else get_chat_template_end_of_turn_token_id(tokenizer)
    stops = [end or tokenizer.eos_token_id]
    model.generation_config.eos_token_id = stops
    model.save_pretrained("model"), tokenizer.save_pretrained("model")
    Path("rows.jsonl").write_text(json.dumps({"question": QUESTION, "answer": ANSWER}))
    flags = "generate --model_name_or_path model --dataset_name rows.jsonl --output_file out.jsonl --overwrite"
    flags += " --reward_funcs exact_match --keep best --prefix_sharing false"

    for sampled in what_the_model_would_write(tokenizer, stops):
        answer = torch.tensor([sampled])
        monkeypatch.setattr(
            GenerationMixin,
            "generate",
            lambda _, input_ids, own=answer, **__: torch.cat([input_ids, own.to(input_ids)], 1),
        )
        assert main(flags.split()) == 0
        (row,) = build("sft", load_data_file("out.jsonl"), "model", check_dataset_labels=False).train_dataset
        trained = [label for label in row["labels"] if label != -100]
        assert tokenizer.decode(trained[: len(sampled)]) == tokenizer.decode(sampled)
        assert trained[: len(sampled)] == sampled
        assert json.loads(Path("out.jsonl").read_text())["completion_reward"] == 1
