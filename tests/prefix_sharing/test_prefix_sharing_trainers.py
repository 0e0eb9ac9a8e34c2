"""Each trainer trains the same weights with `prefix_sharing` as without it, on fewer positions."""

import pytest
import torch
from datasets import Dataset

import trl
from tests.prefix_sharing.test_dpo_prefix_sharing import tried
from tests.tiny_checkpoints import arguments, assistant, checkpoint, image, run_two_processes, user
from trl.experimental import ppo


SYSTEM = [{"role": "system", "content": "Answer each question in a few plain words, and then stop."}]
NAMES = ["SFT", "Reward", "KTO", "GRPO", "RLOO"]


def spread(completion_ids, **kwargs):
    return [float(sum(ids) % 7) for ids in completion_ids]


def dataset_for(name, has_images):
    rows = []
    for index in range(8):
        row = {"prompt": SYSTEM + user("Why" + "?" * (index % 4))}
        row |= {"images": [image(seed=index % 2)]} if has_images else {}
        if name in ("SFT", "KTO"):
            row["completion"] = assistant("Yes" + "!" * index)
        if name == "KTO":
            row["label"] = index % 3 == 0
        if name == "Reward":
            row |= {"chosen": assistant("Yes" + "!" * index), "rejected": assistant("No.")}
        rows.append(row)
    return Dataset.from_list(rows)


def train(name, prefix_sharing, has_images=False, lora=False, dataset=None, passes=None, **kwargs):
    """Return the weights before and after, and the shapes that the first layer got while gradients were on."""
    options = {"max_steps": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "optim": "sgd"}
    options |= {"learning_rate": 0.02, "prefix_sharing": prefix_sharing, "gradient_checkpointing": True}
    more = {"train_dataset": dataset or dataset_for(name, has_images)}
    if name in ("GRPO", "RLOO"):
        options |= {"num_generations": 4, "max_completion_length": 5, "beta": 0.1}
        if has_images:
            options["generation_kwargs"] = {"suppress_tokens": list(range(256, 264))}
    if name == "PPO":
        options |= {"response_length": 5, "num_ppo_epochs": 2, "num_sample_generations": 0, "stop_token": "eos"}
    if name in ("GRPO", "RLOO", "PPO"):
        more["reward_funcs"] = spread
    if lora:
        more["peft_config"] = pytest.importorskip("peft").LoraConfig(target_modules=["q_proj", "v_proj"])
    module = ppo if name == "PPO" else trl
    args = getattr(module, f"{name}Config")(**arguments(**options | kwargs))
    torch.manual_seed(0)
    trainer = getattr(module, f"{name}Trainer")(
        model=checkpoint("qwen2_vl" if has_images else "llama"), args=args, **more
    )
    shapes = []
    if passes is not None:
        tried(trainer)

    def record(module, args):
        if passes is not None:
            passes.append(torch.is_grad_enabled())
        if torch.is_grad_enabled():
            shapes.append(args[0].shape[:2])

    for path, layer in trainer.model.named_modules():
        if path.endswith("layers.0.input_layernorm"):
            layer.register_forward_pre_hook(record)
    before = torch.cat([weight.flatten() for weight in trainer.model.parameters()])
    trainer.train()
    return before, torch.cat([weight.flatten() for weight in trainer.model.parameters()]), shapes


def saving(name, **kwargs):
    """Assert that the weights are the same, and return how many times fewer positions are computed."""
    (before, shared, packed), (_, default, padded) = (train(name, sharing, **kwargs) for sharing in (True, False))
    assert (shared - default).norm() < 0.01 * (default - before).norm()
    assert {rows for rows, _ in packed} == {1}
    return sum(shape.numel() for shape in padded) / sum(shape.numel() for shape in packed)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_text(name, lora):
    assert saving(name, lora=lora) > 2


@pytest.mark.parametrize("name", ["SFT", "KTO", "GRPO"])
def test_images(name):
    assert saving(name, has_images=True) > 1.5


def test_a_shared_token_that_is_trained_counts_for_each_row():
    assert saving("SFT", completion_only_loss=False) > 2


@pytest.mark.parametrize("options", [{"loss_type": "bnpo"}, {"top_entropy_quantile": 0.5}, {"top_k": 20}])
def test_grpo_options(options):
    assert saving("GRPO", **options) > 2


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_a_group_meets_in_one_pass(name):
    longest_prompt = len("".join(turn["content"] for turn in SYSTEM + user("Why???"))) + 31
    assert max(length for _, length in train(name, True)[2]) <= longest_prompt + 4 * 5


@pytest.mark.parametrize(
    "prompts, answer, is_joined",
    [
        (["A long question, " * (2 + 2 * index) for index in range(8)], "Yes", True),
        ([f"{index}?" for index in range(8)], "A long answer. " * 4, False),  # it would be slower
        ([f"{index}: a question with no padding beside it" for index in range(8)], "Y", False),  # or take more memory
    ],
)
def test_ktos_kl_batch_joins_the_main_one_where_that_pays(prompts, answer, is_joined):
    rows = [
        {"prompt": prompt, "completion": f" {index}{answer}", "label": index % 3 == 0}
        for index, prompt in enumerate(prompts)
    ]
    options, passes = {"dataset": Dataset.from_list(rows), "learning_rate": 0.1, "beta": 0.5}, []
    before, shared, _ = train("KTO", True, passes=passes, **options)
    default = train("KTO", False, **options)[1]
    assert (shared - default).norm() < 0.01 * (default - before).norm()
    assert all(passes) == is_joined


def test_rows_that_are_already_joined_are_refused():
    with pytest.raises(ValueError, match="would not be exact.*padding_free"):
        train("SFT", True, packing=True)


def test_kto_joins_its_batches_in_all_processes_or_in_none():
    run_two_processes(__file__)


if __name__ == "__main__":
    checkpoint()
    pays = [{"prompt": "A long question, " * (2 + 2 * index), "completion": f" {index}"} for index in range(4)]
    does_not = [{"prompt": f"{index}?", "completion": f" {index} A long answer." * 4} for index in range(4)]
    for second, is_joined in ((pays, True), (does_not, False)):
        rows, passes = [row | {"label": index % 2 == 0} for index, row in enumerate(pays + second)], []
        train("KTO", True, dataset=Dataset.from_list(rows), passes=passes, gradient_accumulation_steps=1)
        assert all(passes) == is_joined
