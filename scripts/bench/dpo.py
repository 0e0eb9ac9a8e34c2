"""A DPO step (forward, reference and backward): the release, the fork, and the fork with `prefix_sharing`."""

import argparse
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from scripts.series.project import Project

from .harness import SMOLLM, Side, arguments, compare, print_row


class Case(NamedTuple):
    model: str
    pairs: list[tuple[int, int, int]]  # the tokens of the prompt, the chosen and the rejected answer
    one_prompt: bool = False


IMAGE_TOKENS = 256
CASES = {
    "200-token prompts": Case("smollm", [(200, 15, 15)] * 2),
    "long prompts": Case("smollm", [(230, 14, 11), (165, 20, 15)]),
    "even": Case("smollm", [(64, 60, 45), (35, 30, 64)]),
    "long answers": Case("smollm", [(12, 100, 60), (15, 45, 110)]),
    "10x prompts": Case("small", [(2300, 14, 11), (1650, 20, 15)]),
    "images": Case("qwen2_vl", [(IMAGE_TOKENS + 28, 14, 11), (IMAGE_TOKENS + 32, 20, 15)]),
    "4 pairs, 1 prompt": Case("smollm", [(400, 14, 11), (400, 20, 15), (400, 9, 16), (400, 12, 12)], True),
}
# Random Llama weights, for where the real model is too slow or, on a GPU, too small
SIZES = {
    "small": {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "vocab_size": 49152},
    "large": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 12, "vocab_size": 49152},
}


def _model(name: str) -> tuple[Any, Any]:
    import torch
    import transformers

    from tests.support.tiny_checkpoints import load

    torch.manual_seed(0)
    if name == "smollm":
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(SMOLLM)
    sizes = SIZES["large" if name.startswith("large") else "small"]
    heads = sizes["hidden_size"] // 64
    text: dict[str, Any] = sizes | {"num_attention_heads": heads, "num_key_value_heads": heads // 4, "pad_token_id": 0}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        if not name.endswith("qwen2_vl"):
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(**text)), load()[1]
    tiny, processor = load("qwen2_vl")
    text["rope_scaling"] = {"rope_type": "default", "mrope_section": [8, 12, 12]}
    text |= dict.fromkeys(["bos_token_id", "eos_token_id"])  # the defaults lie outside this vocabulary
    vision = {
        "depth": sizes["num_hidden_layers"],
        "embed_dim": heads * 32,
        "num_heads": heads // 2,
        "hidden_size": heads * 64,
    }
    ids = {
        key: value for key, value in tiny.config.to_dict().items() if key.startswith(("image_", "video_", "vision_s"))
    }
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **ids)
        return transformers.Qwen2VLForConditionalGeneration(config), processor


def _rows(case: Case) -> list[dict[str, Any]]:
    from tests.support.tiny_checkpoints import assistant, image, user

    rng, rows = random.Random(0), []
    for number, lengths in enumerate(case.pairs):
        row: dict[str, Any]
        if case.model.endswith("qwen2_vl"):  # a token for each letter; the template adds 21 and 2
            prompt, chosen, rejected = lengths[0] - IMAGE_TOKENS - 21, lengths[1] - 2, lengths[2] - 2
            row = {
                "prompt": user("?" * prompt),
                "chosen": assistant("a" * chosen),
                "rejected": assistant("b" * rejected),
            }
            rows.append(row | {"images": [image(448, 448, number)]})
        else:
            keys = ("prompt_ids", "chosen_ids", "rejected_ids")
            row = {key: rng.choices(range(10, 40000), k=length) for key, length in zip(keys, lengths, strict=True)}
            rows.append(row | ({"prompt_ids": rows[0]["prompt_ids"]} if case.one_prompt and rows else {}))
    return rows


def build(case: Case, **options: Any) -> Callable[[], float]:
    import copy

    from datasets import Dataset

    from trl import DPOConfig, DPOTrainer

    (model, processor), rows = _model(case.model), _rows(case)
    # The release cannot prepare rows that are already tokenized, but its collator reads them
    dataset = Dataset.from_list(rows if "images" in rows[0] else [{"prompt": "a", "chosen": " b", "rejected": " c"}])
    args = DPOConfig(**arguments(max_length=None, gradient_checkpointing=False, **options))
    trainer = DPOTrainer(model, copy.deepcopy(model), args, train_dataset=dataset, processing_class=processor)
    model.train()

    def step() -> float:
        batch = trainer._prepare_inputs(trainer.data_collator([dict(row) for row in rows]))
        with trainer.accelerator.autocast():
            loss = trainer.compute_loss(model, batch)
        loss.backward()
        model.zero_grad(set_to_none=False)  # the gradients stay allocated, so that only activations are measured
        return trainer._metrics["train"]["logps/chosen"][-1]

    return step


def ideal_ratio(case: Case) -> float:
    """Positions in the padded batch, over tokens when each prompt is held once."""
    prompts = [prompt for prompt, _, _ in case.pairs][: 1 if case.one_prompt else None]
    padded = 2 * len(case.pairs) * max(prompt + max(answers) for prompt, *answers in case.pairs)
    return padded / (sum(prompts) + sum(sum(answers) for _, *answers in case.pairs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"any of {list(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--large", action="store_true", help="for a GPU: 0.7B random weights, and 4 times the pairs")
    options = parser.parse_args()

    print_row(
        "case", "stock s", "fork ×", "shared ×", "sharing alone ×", "ideal ×", "stock MiB", "shared MiB", "memory ×"
    )
    for name in options.cases:
        case = CASES[name]
        if options.large:
            pairs = [(1200, *pair[1:]) for pair in case.pairs] if case.one_prompt else case.pairs
            model = "large qwen2_vl" if case.model == "qwen2_vl" else "large"
            case = Case(model, pairs if pairs[0][0] > 1000 else pairs * 4, case.one_prompt)
        with Side(Project().pin().release) as stock, Side() as fork, Side(prefix_sharing=True) as shared:
            sides = {"stock": stock, "fork": fork, "shared": shared}
            results = compare(sides, partial(build, case), options.repeats)
        old, plain, new = results.values()
        if abs(new.value - old.value) > 0.01 * abs(old.value):
            raise SystemExit(f"The log-probabilities differ: {old.value} and {new.value}")
        speeds = old.seconds / plain.seconds, old.seconds / new.seconds, plain.seconds / new.seconds
        memory = round(old.memory), round(new.memory), old.memory / new.memory
        print_row(name, old.seconds, *speeds, ideal_ratio(case), *memory)


if __name__ == "__main__":
    main()
