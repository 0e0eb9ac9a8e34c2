import json
import os
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import trl
from trl.experimental.orpo import ORPOConfig, ORPOTrainer


MODEL = "trl-internal-testing/tiny-LlamaForCausalLM-3.2"
PAIRS = [{"prompt": f"Row {n}:", "chosen": " yes" * (1 + n * n % 7), "rejected": " no" * (9 - n)} for n in range(9)]
ROWS = {
    "SFT": [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS],
    "KTO": [{"prompt": row["prompt"], "completion": row["chosen"], "label": n % 3 > 0} for n, row in enumerate(PAIRS)],
    "GRPO": [{"prompt": "abc"[n % 3] * (n + 1)} for n in range(9)],
}
ROWS["RLOO"] = ROWS["GRPO"]
ONLINE = {"num_generations": 2, "max_completion_length": 3, "top_k": 1, "beta": 0.1}
CASES = [
    ("SFT", {}),
    ("SFT", {"padding_free": True, "max_length": None}),
    ("DPO", {"loss_type": ["sigmoid", "sft"]}),
    ("Reward", {"center_rewards_coefficient": 0.1}),
    ("KTO", {}),
    ("GRPO", ONLINE),
    ("RLOO", ONLINE),
    ("RLOO", ONLINE | {"beta": 0.0}),
]


def length(prompts, **kwargs):
    return [None if len(prompt) == 2 else float(len(prompt) ** 2) for prompt in prompts]


def evaluate(folder, model, name, options, batch_size, trainer_class=None):
    rows = Dataset.from_list(ROWS.get(name, PAIRS))
    args = (ORPOConfig if name == "ORPO" else getattr(trl, f"{name}Config"))(
        folder, use_cpu=True, bf16=False, report_to="none", per_device_eval_batch_size=batch_size, **options
    )
    more = {"reward_funcs": length} if "beta" in options else {}
    more |= {"processing_class": AutoTokenizer.from_pretrained(model)} if name == "ORPO" else {}
    trainer = (trainer_class or getattr(trl, f"{name}Trainer"))(
        model, args=args, train_dataset=rows, eval_dataset=rows, **more
    )
    for weight in trainer.model.parameters():  # so that the policy is not the reference
        weight.data *= 0.8
    metrics = trainer.evaluate()
    if name == "RLOO" and options["beta"]:  # the reward includes the KL, whose rounding makes equal rewards differ
        del metrics["eval_frac_reward_zero_std"]
    unsteady = ("time", "second", "clip_ratio", *["loss"] * ("beta" in options))
    return {key: value for key, value in metrics.items() if not any(word in key for word in unsteady)}


@pytest.mark.parametrize("name, options", CASES)
def test_any_batch_size_gives_what_one_batch_does(tmp_path, name, options):
    whole = evaluate(tmp_path, MODEL, name, options, 18)
    for size in (2, 8):
        assert evaluate(tmp_path, MODEL, name, options, size) == pytest.approx(whole, rel=1e-4, abs=1e-4)


def test_sft_gives_the_mean_over_tokens_and_keeps_a_subclasss_term(tmp_path):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    for weight in model.parameters():
        weight.data *= 0.8
    losses = []
    for row in ROWS["SFT"]:
        ids = tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token, return_tensors="pt")["input_ids"]
        all_losses = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
        losses += all_losses[len(tokenizer(row["prompt"])["input_ids"]) - 1 :].tolist()

    class PlusOne(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + 1

    expected = sum(losses) / len(losses) + 1
    assert evaluate(tmp_path, MODEL, "SFT", {}, 1, PlusOne)["eval_loss"] == pytest.approx(expected, rel=1e-4)


def test_another_trainers_batches_are_weighed_by_their_rows(tmp_path):
    whole, uneven = (evaluate(tmp_path, MODEL, "ORPO", {}, size, ORPOTrainer) for size in (9, 8))
    for key in ("eval_rewards/margins", "eval_rewards/accuracies", "eval_logps/chosen"):
        assert uneven[key] == pytest.approx(whole[key], rel=1e-4)


def test_each_eval_dataset_has_its_own_metrics(tmp_path):
    rows = Dataset.from_list(PAIRS)
    args = trl.DPOConfig(tmp_path, bf16=False, report_to="none")
    trainer = trl.DPOTrainer(MODEL, args=args, train_dataset=rows, eval_dataset={"a": rows.take(2), "b": rows})
    assert trainer.evaluate()["eval_a_logps/chosen"] == pytest.approx(
        trainer.evaluate(rows.take(2))["eval_logps/chosen"]
    )


def test_two_processes_count_no_row_twice(tmp_path):
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(MODEL).save_pretrained(tmp_path / "model")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=2", __file__, tmp_path], check=True, timeout=600)
    for (name, options), metrics in zip(CASES, json.loads((tmp_path / "0.json").read_text()), strict=True):
        expected = evaluate(tmp_path, str(tmp_path / "model"), name, options, 18)
        assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-4), name


if __name__ == "__main__":
    results = [evaluate(sys.argv[1], f"{sys.argv[1]}/model", name, options, 4) for name, options in CASES]
    with open(f"{sys.argv[1]}/{torch.distributed.get_rank()}.json", "w") as file:
        json.dump(results, file)
    torch.distributed.barrier()
    os._exit(0)  # a native thread sometimes aborts the process while Python shuts down
