"""What PPO refuses, because it would otherwise train on something other than was meant."""

import pytest
import safetensors.torch
import torch
import transformers
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from tests.support.ppo_runs import CHATS, QUESTIONS, reward_folder, trainer_for
from tests.support.tiny_checkpoints import EOS, checkpoint, image, load
from trl.fork.commands import ppo


PICTURES = [row | {"image": image()} for row in CHATS]
TOKENS = [{"input_ids": [1, 20 + row]} for row in range(4)]
IDS = torch.tensor([[1, 20, 21]] * 4)
BATCH = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
ROLLOUT = {"prompt_ids": [[1, 20]] * 4, "completion_ids": [[30, 31]] * 4}


def scorer(num_labels=1):
    return AutoModelForSequenceClassification.from_pretrained(checkpoint(), num_labels=num_labels)


@pytest.mark.parametrize(
    "batch, cause",
    [
        (IDS, "must return a dictionary"),
        (BATCH | {"input_ids": IDS[:2]}, "must return a dictionary"),
        (BATCH | {"attention_mask": torch.zeros_like(IDS)}, "A prompt has no tokens"),
        (BATCH | {"position_ids": torch.arange(3)}, "has 3 entries for 4 rows"),
    ],
)
def test_a_collator_that_breaks_the_contract(batch, cause):
    with pytest.raises(ValueError, match=cause):
        trainer_for(TOKENS, data_collator=lambda rows: batch).train()


def test_a_length_that_the_pad_token_hides():
    tokenizer = load()[1]
    tokenizer.pad_token = EOS
    batch = {"input_ids": IDS.index_fill(1, torch.tensor(2), tokenizer.eos_token_id)}
    with pytest.raises(ValueError, match="its length is unknown"):
        trainer_for(TOKENS, processing_class=tokenizer, data_collator=lambda rows: batch).train()


def test_a_collators_input_that_no_model_takes_is_named(caplog):
    trainer_for(TOKENS, data_collator=lambda rows: BATCH | {"depth_map": torch.ones(4)}).train()
    assert "['depth_map'], which no model takes" in caplog.text


def test_rows_of_another_kind_of_dataset_with_no_tokens():
    with pytest.raises(ValueError, match="but no `input_ids`"):
        trainer_for(tuple({"words": question} for question in QUESTIONS)).train()


@pytest.mark.parametrize(
    "output, cause",
    [
        ({"completion_ids": [[30]] * 4}, "must return a dictionary"),
        (ROLLOUT | {"completion_ids": [[30]]}, "returned 1 `completion_ids` for 4 prompts"),
        (ROLLOUT | {"env_mask": [[1]] * 4}, "an `env_mask` of 1 with"),
        (ROLLOUT | {"env_mask": [[0, 0]] * 4}, "with 0 ones"),
    ],
)
def test_a_rollout_that_breaks_the_contract(output, cause):
    with pytest.raises(ValueError, match=cause):
        trainer_for(rollout_func=lambda prompts, trainer: output).train()


@pytest.mark.parametrize("options, cause", [({"temperature": 0.1}, "cannot set"), ({"top_q": 0.5}, "Unknown")])
def test_generation_kwargs_that_would_not_apply(options, cause):
    with pytest.raises(ValueError, match=cause):
        trainer_for(config={"generation_kwargs": options}).train()


def test_a_stream_with_no_end_given():
    with pytest.raises(ValueError, match="A stream has no length"):
        trainer_for(Dataset.from_list(CHATS).to_iterable_dataset(), config={"max_steps": -1})


def test_a_model_among_the_reward_functions():
    with pytest.raises(TypeError, match="Pass a model as `reward_model`"):
        trainer_for(reward_funcs=[scorer()])


@pytest.mark.parametrize("rows", [CHATS, TOKENS])
def test_a_reward_model_with_two_outputs(rows):
    with pytest.raises(ValueError, match="must give one number, not 2"):
        trainer_for(rows, reward_model=scorer(2), value_model=scorer()).train()


def test_a_reward_model_that_cannot_read_the_prompts(tmp_path):
    with pytest.raises(ValueError, match="which the reward model would never see"):
        trainer_for(PICTURES, checkpoint("qwen2_vl"), reward_model=reward_folder("same", tmp_path))
    tokenizer = load()[1]
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="has no chat template"):
        trainer_for(reward_model=scorer(), reward_processing_class=tokenizer)


def test_a_gradient_that_is_not_finite_moves_no_weight():
    trainer = trainer_for()
    trainer.policy_model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(
        FloatingPointError, match="step 1 has the norm nan, and it was not applied. The step had 4 rows"
    ):
        trainer.train()
    torch.testing.assert_close(trainer.policy_model.cpu().state_dict(), load()[0].state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("part, cause", [(".", "does not hold this model"), ("value_model", "hold this critic")])
def test_a_checkpoint_that_lacks_a_weight(part, cause, tmp_path):
    config = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1}
    trainer_for(config=config).train()
    path = tmp_path / "checkpoint-1" / part / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    with pytest.raises(ValueError, match=cause):
        trainer_for(config=config).train(resume_from_checkpoint=True)


def test_continuous_batching_with_images():
    with pytest.raises(ValueError, match="takes only text"):
        trainer_for(PICTURES, checkpoint("qwen2_vl"), {"use_transformers_continuous_batching": True}).train()


def test_continuous_batching_that_fails(monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate_batch", lambda *args, **kwargs: {})
    with pytest.raises(RuntimeError, match="Continuous batching failed"):
        trainer_for(config={"use_transformers_continuous_batching": True}).train()


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--reward_funcs think_format_reward", "there is no policy"),
        ("--model_name_or_path a", "there is no reward"),
        ("--model_name_or_path a --reward_funcs math.is_short", "cannot load the reward function 'math.is_short'"),
    ],
)
def test_a_command_that_lacks_something(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        ppo.main(*ppo.make_parser().parse_args_and_config([*flags.split(), "--use_cpu"]))
