"""Where our code meets trl's trainers and transformers' `Trainer`."""

import pytest
import transformers
from datasets import Dataset

import trl
from tests.support.tiny_checkpoints import image, load
from tests.support.trainers import build
from trl.experimental.ppo import PPOTrainer
from trl.fork.data.task import Task
from trl.fork.hooks.overrides import idle_overrides
from trl.fork.tokens.pipeline import Collation, RowPipeline
from trl.fork.tokens.render import Renderer
from trl.fork.tokens.upstream import UpstreamPreparation


pytestmark = pytest.mark.quick


TRAINERS = [*(getattr(trl, f"{name}Trainer") for name in ("SFT", "DPO", "Reward", "KTO", "GRPO", "RLOO")), PPOTrainer]
PUBLIC = {"check_labels", "show_labels", "run_findings"}


@pytest.mark.parametrize("trainer_class", TRAINERS)
def test_our_mixins_add_no_name_that_a_subclass_would_choose(trainer_class):
    mixins = [base for base in trainer_class.__mro__ if base.__name__.endswith("Hooks")]
    names = {name for base in mixins for name in vars(base) if not name.startswith(("_trl_", "__"))}
    assert names and names - set(dir(transformers.Trainer)) <= PUBLIC | {"_is_vision_dataset"} | set(
        idle_overrides(trainer_class)
    )


def test_a_subclass_with_helpers_of_its_own():
    helpers = dict.fromkeys(["_tokenize", "_render", "_settings", "_survey", "_reader", "_watch", "_task"], None)
    mine = type("Mine", (trl.SFTTrainer,), helpers)
    rows = [{"prompt": "It is", "completion": " blue."}]
    assert build("sft", rows, trainer_class=mine).train().training_loss == build("sft", rows).train().training_loss


@pytest.mark.parametrize("trainer_class", TRAINERS)
def test_each_private_override_has_something_to_override(trainer_class):
    assert not idle_overrides(trainer_class), "transformers has renamed these methods, so ours are never called"


def test_a_renamed_method_gets_one_warning(monkeypatch, caplog):
    monkeypatch.delattr(transformers.Trainer, "_load_best_model")
    trainer = build("sft", [{"text": "a"}], trainer_class=type("Mine", (trl.SFTTrainer,), {}), max_steps=1)
    trainer.train()
    trainer.train()
    assert caplog.text.count("`Trainer._load_best_model`") == 1


def test_a_row_pipeline_needs_no_trainer():
    tokenizer, args = load()[1], trl.DPOConfig(use_cpu=True, bf16=False, max_length=12)
    pipeline = RowPipeline(Task.DPO, Collation.of(None, None, tokenizer, args))
    rows = [{"prompt": prompt, "chosen": " a", "rejected": " b"} for prompt in ("Why?", "Why? " * 9)]
    upstream = UpstreamPreparation(method=pytest.fail, arguments={})  # pairs need nothing of trl's own preparation
    prepared = pipeline.prepare(Dataset.from_list(rows), "train", Renderer(tokenizer), args, upstream=upstream)
    assert len(prepared.whole) == 2 and list(prepared.final["prompt_ids"]) == [tokenizer.encode("Why?")]


@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "grpo", "rloo"])
def test_images_for_a_text_model_get_the_words_of_stocks_error(name):
    answers = {"completion": " a", "label": True} if name != "dpo" else {"chosen": " a", "rejected": " b"}
    with pytest.raises(ValueError, match="vision-related.*vision-language model"):
        build(name, [{"prompt": "Why?", "images": [image()]} | answers] * 4)


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_a_stream_of_plain_prompts_keeps_its_column_names(name):
    stream = Dataset.from_list([{"prompt": "Why?", "level": 1}] * 4).to_iterable_dataset()
    trainer = build(name, stream, eval_dataset=stream, max_steps=1, per_device_eval_batch_size=2)
    assert trainer.eval_dataset.column_names == ["prompt", "level"]
