import random

import pytest
from datasets import Dataset

from tests.support.shared_pairs import tried
from tests.support.tiny_checkpoints import (
    EOS,
    IMAGE,
    arguments,
    assistant,
    chat_prompt,
    checkpoint,
    image,
    load,
    text_logp,
    token_logps,
    user,
)
from trl import DPOConfig, DPOTrainer


pytestmark = pytest.mark.quick


def score(rows, model_type, watch):
    """Return the log-probs of all chosen and then all rejected answers, and the input that `watch(model)` got."""
    dataset, seen = Dataset.from_list(rows), []
    trainer = DPOTrainer(
        checkpoint(model_type), None, DPOConfig(**arguments(prefix_sharing=True)), None, dataset, dataset
    )
    watch(tried(trainer).model).register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    chosen, rejected = trainer.compute_ref_log_probs(trainer.model, next(iter(trainer.get_eval_dataloader())))
    return chosen.tolist() + rejected.tolist(), seen[0]


@pytest.mark.parametrize("seed", range(6))
def test_each_prefix_in_the_batch_is_run_once(seed):
    rng = random.Random(seed)
    system = rng.choices(range(20, 99), k=9)
    rows = [
        {
            key: system * (key == "prompt_ids") + rng.choices([10, 11], k=rng.randint(1, 5))
            for key in ("prompt_ids", "chosen_ids", "rejected_ids")
        }
        for _ in range(rng.randint(2, 7))
    ]
    actual, tokens = score(rows, "llama", lambda model: model.get_input_embeddings())
    parts = [(row["prompt_ids"] + row[key], len(row[key])) for key in ("chosen_ids", "rejected_ids") for row in rows]
    model = load()[0]
    assert actual == pytest.approx(
        [token_logps(model, {"input_ids": [ids]}, count).sum().item() for ids, count in parts], abs=1e-3
    )
    assert tokens.numel() == len({tuple(ids[:end]) for ids, _ in parts for end in range(1, len(ids) + 1)})


def test_pairs_on_one_image_share_it_and_no_other():
    seeds, questions = [0, 1, 0, 0], ["Who?", "Who?", "What?", "Who?"]
    rows = [
        {
            "images": [image(seed=seed)],
            "prompt": user(question),
            "chosen": assistant(f"cat {index}"),
            "rejected": assistant("no"),
        }
        for index, (seed, question) in enumerate(zip(seeds, questions, strict=True))
    ]
    actual, patches = score(rows, "qwen2_vl", lambda model: model.model.visual.patch_embed)
    model, processor = load("qwen2_vl")
    expected = [
        text_logp(
            model, processor, chat_prompt(IMAGE + question), f"{row[key][0]['content']}{EOS}\n", images=row["images"]
        )
        for key in ("chosen", "rejected")
        for row, question in zip(rows, questions, strict=True)
    ]
    assert actual == pytest.approx(expected, abs=1e-2) and len(patches) == 2 * 16
