"""Sample responses, and read the value and reward models. Masks come from the batch, never from the pad id."""

import math
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from ..common.isolation import forked_rng, generating
from ..compute.passes.inference import inference_of
from ..compute.sharing.parts import backbone_of, plain
from ..data.dataset import Data
from .batches import Batch, batch_of, input_names, prompt_batch


if TYPE_CHECKING:
    from trl.experimental.ppo.ppo_trainer import PPOTrainer

_FIXED = {"max_new_tokens", "max_length", "temperature", "eos_token_id", "stop_strings", "num_return_sequences"}


def sample_continuously(policy: PreTrainedModel, prompts: Batch, config: Any, responses: Tensor) -> None:
    """Write a response to each prompt into `responses`. The policy keeps its precision."""
    if prompts.extras:
        raise ValueError(
            f"`use_transformers_continuous_batching` takes only text, but the batch has {sorted(prompts.extras)}. Turn "
            "it off."
        )
    ids, _ = prompts.unpadded()
    seed = int(torch.randint(2**31, ()))
    batching = transformers.ContinuousBatchingConfig(
        seed=seed, drop_unsupported_processors=False, max_batch_tokens=512
    )
    # Left to itself, the cache would take the memory that training needs
    pages = sum(math.ceil((len(row) + config.max_new_tokens) / batching.page_size) for row in ids)
    batching.num_blocks = 2 * pages
    with forked_rng(responses.device):
        outputs = plain(policy).generate_batch(
            ids, generation_config=config, continuous_batching_config=batching, progress_bar=False
        )
    if len(outputs) < len(ids) or any(output.error for output in outputs.values()):
        raise RuntimeError(
            "Continuous batching failed, as logged above. Turn off `use_transformers_continuous_batching`."
        )
    for row, output in zip(responses, outputs.values(), strict=True):
        row[: len(output.generated_tokens)] = torch.tensor(output.generated_tokens)


def _generation_config(trainer: "PPOTrainer", greedy: bool) -> GenerationConfig:
    config = plain(trainer.policy_model).config
    # A sampled placeholder would have no image behind it
    placeholders = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video")]
    args = trainer.args
    options = {
        "max_new_tokens": args.response_length,
        "eos_token_id": trainer.stop_token_id,
        "pad_token_id": trainer.stop_token_id or 0,
        "suppress_tokens": [token_id for token_id in placeholders if token_id is not None] or None,
        "repetition_penalty": args.repetition_penalty,
        "use_cache": True,
    }
    sampling = {"do_sample": True, "temperature": trainer.temperature}
    sampling |= {"top_k": args.top_k, "top_p": args.top_p, "min_p": args.min_p}
    extra = args.generation_kwargs or {}
    # Responses are cut and scored by the config's own settings
    if taken := sorted(extra.keys() & _FIXED):
        raise ValueError(
            f"`generation_kwargs` cannot set {taken}. Use `response_length`, `temperature` or `stop_token_id`."
        )
    if unknown := sorted(extra.keys() - vars(GenerationConfig()).keys()):
        raise ValueError(f"Unknown `generation_kwargs` {unknown}. They must be options of `GenerationConfig`.")
    if greedy:
        return GenerationConfig(**options | {key: value for key, value in extra.items() if key not in sampling})
    return GenerationConfig(**options | sampling | extra)


def response_mask(responses: Tensor, stop_token_id: int | None) -> Tensor:
    """True up to and including each row's first stop token."""
    if stop_token_id is None:
        return torch.ones_like(responses, dtype=torch.bool)
    is_stop = (responses == stop_token_id).long()
    return is_stop.cumsum(1) - is_stop == 0


def roll_out(
    trainer: "PPOTrainer", inputs: dict[str, Any], indices: list[int], dataset: Data, greedy: bool = False
) -> Batch:
    """Return the prompts of some rows, which `inputs` holds collated, each followed by a response from the policy."""
    args, policy, config = trainer.args, trainer.policy_model, _generation_config(trainer, greedy)
    if trainer.rollout_func is not None:
        with generating(trainer, policy, config, args.ds3_gather_for_generation), trainer.accelerator.autocast():
            output = trainer.rollout_func(
                [row["prompt"] for row in trainer.prompt_collator.rows(dataset, indices)], trainer
            )
        return batch_of(output, indices, args.device)
    if not inputs["attention_mask"].any(1).all():
        raise ValueError("A prompt has no tokens, so there is nothing to generate from. Remove the empty rows.")
    inputs = {key: value.to(args.device) if isinstance(value, Tensor) else value for key, value in inputs.items()}
    prompts = prompt_batch(inputs, plain(policy).config)
    names = input_names(plain(policy)) | {"input_ids", "attention_mask"}

    in_step = args.world_size > 1 and (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
    responses = prompts.tokens["input_ids"].new_full((len(prompts), args.response_length), config.pad_token_id)
    with generating(trainer, policy, config, args.ds3_gather_for_generation), trainer.accelerator.autocast():
        if args.use_transformers_continuous_batching:
            sample_continuously(policy, prompts, config, responses)
        else:
            for rows in torch.arange(len(prompts)).split(args.local_rollout_forward_batch_size):
                part = prompts.select(rows)
                kwargs = {key: value for key, value in part.inputs().items() if key in names}
                with inference_of(trainer).generating(policy, config):
                    output = policy.generate(**kwargs, generation_config=config, synced_gpus=in_step)
                responses[rows, : output.size(1) - part.response_start] = output[:, part.response_start :]
    mask = response_mask(responses, trainer.stop_token_id)
    width = int(mask.sum(1).max())
    return prompts.with_responses(responses[:, :width], mask[:, :width])


def _token_scores(model: PreTrainedModel, batch: Batch) -> Tensor:
    """The output of `model.score` at the last prompt token and at each response token: `(rows, width + 1)`."""
    hidden = backbone_of(model)(**batch.inputs_for(model)).last_hidden_state
    head = plain(model).score
    scores = head(hidden[:, -batch.response_width - 1 :].to(next(head.parameters()).device))
    if scores.size(-1) != 1:
        raise ValueError(f"A value or reward model must give one number, not {scores.size(-1)}. Use `num_labels=1`.")
    return scores.squeeze(-1).float().to(batch.responses.device)


def response_values(value_model: PreTrainedModel, batch: Batch) -> Tensor:
    """The value of the state before each response token, and 0 on padding: `(rows, width)`."""
    return _token_scores(value_model, batch)[:, :-1].masked_fill(~batch.response_mask, 0)


def model_scores(reward_model: PreTrainedModel, batch: Batch) -> Tensor:
    """The reward model's output at the last token of each response: `(rows,)`."""
    return _token_scores(reward_model, batch).gather(1, batch.response_mask.sum(1, keepdim=True)).squeeze(1)
