"""Where our code meets trl's trainers and transformers' `Trainer`."""

import pytest
import transformers

import trl
from tests.support.tiny_checkpoints import image
from tests.support.trainers import build
from trl.experimental.ppo import PPOTrainer
from trl.fork.hooks.base import idle_overrides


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


def test_a_renamed_method_stops_the_run(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_load_best_model")
    with pytest.raises(RuntimeError, match="`Trainer._load_best_model`"):
        build("sft", [{"text": "a"}], trainer_class=type("Mine", (trl.SFTTrainer,), {}), max_steps=1).train()


@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "grpo", "rloo"])
def test_images_for_a_text_model_get_the_words_of_stocks_error(name):
    answers = {"completion": " a", "label": True} if name != "dpo" else {"chosen": " a", "rejected": " b"}
    with pytest.raises(ValueError, match="vision-related.*vision-language model"):
        build(name, [{"prompt": "Why?", "images": [image()]} | answers] * 4)
