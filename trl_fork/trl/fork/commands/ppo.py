"""`trl ppo`: train a policy against a reward model, reward functions, or both."""

import os
from dataclasses import dataclass
from typing import Any

from ..checkpoints.stopping import StopOnSignal
from ..common.options import option
from .data_options import FileParser, FileScriptArguments
from .file_arguments import load_splits
from .functions import load_reward_function
from .summary import announce, sum_up


@dataclass
class PPOScriptArguments(FileScriptArguments):
    reward_funcs: list[str] | None = option(
        None,
        "Reward functions: `accuracy_reward`, `reasoning_accuracy_reward`, `think_format_reward`, "
        "`get_soft_overlong_punishment`, a metric such as `exact_match`, `my_rewards.py:is_short`, or an import path.",
    )
    value_model_path: str | None = option(
        None, "The critic to start from. By default it is made from the reward model, or else the policy."
    )


def main(script_args: PPOScriptArguments, training_args: Any, model_args: Any, dataset_args: Any) -> None:
    from trl import get_peft_config, get_quantization_config
    from trl.experimental.ppo import PPOTrainer

    if model_args.model_name_or_path is None:
        raise SystemExit("error: there is no policy. Give --model_name_or_path.")
    if not (training_args.reward_model_path or script_args.reward_funcs):
        raise SystemExit("error: there is no reward. Give --reward_model_path, --reward_funcs, or both.")
    if training_args.stop_token_id is None and training_args.stop_token is None:
        training_args.stop_token = "eos"
    options = {"revision": model_args.model_revision, "attn_implementation": model_args.attn_implementation}
    options |= {"dtype": model_args.dtype}
    if (quantization := get_quantization_config(model_args)) is not None:
        options["quantization_config"] = quantization
    reward_funcs = [load_reward_function(name) for name in script_args.reward_funcs or ()]
    train_dataset, eval_dataset = load_splits(script_args, training_args, dataset_args, "ppo")
    given = training_args.model_init_kwargs or {}
    training_args.model_init_kwargs = options | given

    trainer = PPOTrainer(
        training_args,
        model=model_args.model_name_or_path,
        reward_model=training_args.reward_model_path,
        value_model=script_args.value_model_path,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        peft_config=get_peft_config(model_args),
        reward_funcs=reward_funcs,
    )
    announce(trainer)
    trainer.add_callback(StopOnSignal())
    trainer.train()
    trainer.save_model(training_args.output_dir)
    trainer.accelerator.print(f"Saved the policy to {training_args.output_dir}.")
    sum_up(trainer, script_args, model_args.model_name_or_path, dataset_args)
    trainer.accelerator.end_training()


def make_parser(prog: str | None = None) -> FileParser:
    os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl import DatasetMixtureConfig, ModelConfig
    from trl.experimental.ppo import PPOConfig

    groups: Any = (PPOScriptArguments, PPOConfig, ModelConfig, DatasetMixtureConfig)
    parser = FileParser(groups, prog=prog)
    parser.set_defaults(reward_model_path=None)
    return parser
