"""Take the options that trl (since 0.9) and transformers (since 4.40) have only renamed."""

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


def add_older_names(parser: ArgumentParser) -> dict[str, str]:
    """Have `parser` take the flags that were only renamed, and return the new name of each."""
    flags = parser._option_string_actions
    renamed = _RENAMED | (_RENAMED_IN_RLOO if "--normalize_advantages" in flags else {})
    renamed = {old: new for old, new in renamed.items() if f"--{old}" not in flags and f"--{new}" in flags}
    flags.update({f"--{old}": flags[f"--{new}"] for old, new in renamed.items()})
    return renamed
