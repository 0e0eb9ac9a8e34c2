"""
Options that published recipes have and today's commands lack.

Those of trl and transformers are from the configs and deprecation notices of trl 0.9 to 1.12 and transformers 4.40 to 5.10.
"""

from argparse import ArgumentParser


_RENAMED = {
    "torch_dtype": "dtype",
    "max_seq_length": "max_length",
    "use_liger": "use_liger_kernel",
    "use_liger_loss": "use_liger_kernel",
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "wandb_log_unique_prompts": "log_unique_prompts",
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps",  # which takes a share of the steps too
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "no_cuda": "use_cpu",
    "push_to_hub_token": "hub_token",
    "torchdynamo": "torch_compile_backend",
}
_RENAMED_IN_RLOO = {
    "exp_name": "run_name",
    "num_mini_batches": "steps_per_generation",
    "response_length": "max_completion_length",
    "num_ppo_epochs": "num_iterations",
    "cliprange": "epsilon",
    "kl_coef": "beta",
    "rloo_k": "num_generations",
    "normalize_reward": "normalize_advantages",
}

_REMOVED_FROM_TRL = {
    "max_prompt_length": "Prompts are no longer cut, so remove it, and filter long prompts out of the dataset.",
    "max_completion_length max_target_length": "Only the trainers that generate have it. Here `max_length` bounds a whole row.",
    "rpo_alpha": "Add `sft` to `loss_type`, with this value as its weight in `loss_weights`.",
    "reference_free": "For an objective with no reference, use `CPOTrainer`.",
    "model_adapter_name ref_adapter_name": "The reference is a copy of the model's active adapter.",
    "ref_model_init_kwargs": "Load the reference yourself, and pass it to the trainer as `ref_model`.",
    "tools": "Give the dataset a `tools` column.",
    "padding_value": "Use `pad_token`.",
    "generate_during_eval": "In SFT and DPO, use `predict_with_generate`.",
    "gradient_checkpointing_use_reentrant": "Put `use_reentrant` into `activation_checkpointing_kwargs`.",
    "num_of_sequences chars_per_token": "`max_length` sets the length of a packed row.",
    "total_episodes": "Only PPO has it. Use `max_steps`.",
    "vllm_device vllm_dtype vllm_max_model_len": "Start a server with `trl vllm-serve`, which takes such settings.",
    "dataset_batch_size force_use_ref_model label_pad_token_id use_logits_to_keep use_num_logits_to_keep "
    "base_model_attribute_name is_encoder_decoder sanity_check": "Nothing takes its place, so remove it.",
}
_REMOVED_FROM_TRANSFORMERS = {
    "logging_dir": "Set the environment variable TENSORBOARD_LOGGING_DIR.",
    "save_safetensors": "Weights are always saved so. Remove it.",
    "group_by_length": "Set `train_sampling_strategy` to `group_by_length`.",
    "adafactor": "Set `optim` to `adafactor`.",
    "include_inputs_for_metrics": "Add `inputs` to `include_for_metrics`.",
    "dispatch_batches split_batches": "It is a key of `accelerator_config`.",
    "fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap": "It is a key of `fsdp_config`, without `fsdp_`.",
    "push_to_hub_model_id push_to_hub_organization": "Give the whole name as `hub_model_id`.",
    "tpu_metrics_debug": "Set `debug` to `tpu_metrics_debug`.",
    "use_mps_device jit_mode_eval use_ipex fp16_opt_level fp16_backend half_precision_backend tpu_num_cores past_index "
    "use_legacy_prediction_loop mp_parameters ray_scope include_tokens_per_second": "Remove it.",
}
_OF_OTHER_SCRIPTS = {
    "dataset_mixture dataset_mixer dataset_splits": "List the sources under `datasets:`, each with a `path` and a `split`.",
    "chat_template": "In SFT, save it as a .jinja file, and give that as `chat_template_path`.",
    "hub_model_revision": "The branch to push to is `hub_revision`.",
    "dataset_prompt_column": "Set `dataset_columns` to {question: your_column}.",
    "wandb_entity wandb_project": "Set WANDB_ENTITY or WANDB_PROJECT, under `env:`.",
}


def add_older_names(parser: ArgumentParser) -> dict[str, str]:
    """Have `parser` take the flags that were only renamed, and return the new name of each."""
    flags = parser._option_string_actions
    renamed = _RENAMED | (_RENAMED_IN_RLOO if "--normalize_advantages" in flags else {})
    renamed = {old: new for old, new in renamed.items() if f"--{old}" not in flags and f"--{new}" in flags}
    flags.update({f"--{old}": flags[f"--{new}"] for old, new in renamed.items()})
    return renamed


def fate_of(name: str) -> str | None:
    """Say what became of an option. The result follows its name."""
    origins = (
        ("was removed from trl.", _REMOVED_FROM_TRL),
        ("was removed from transformers.", _REMOVED_FROM_TRANSFORMERS),
        ("belongs to the scripts of alignment-handbook or open-r1, and not to trl.", _OF_OTHER_SCRIPTS),
    )
    fates = (f"{origin} {fate}" for origin, table in origins for names, fate in table.items() if name in names.split())
    return next(fates, None)
