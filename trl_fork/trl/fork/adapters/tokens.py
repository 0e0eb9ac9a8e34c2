"""Have a model learn the tokens that it is to write, and stop where its turns end."""

import copy
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import is_peft_model
from datasets import Dataset
from jinja2 import TemplateError
from torch import nn
from transformers import AutoConfig, PreTrainedModel, TrainingArguments

from trl.chat_template_utils import get_chat_template_end_of_turn_token_id
from trl.trainer.utils import maybe_gather_lm_head_ctx

from ..common.escaping import warn
from ..common.findings import Fault, Findings
from ..data.dataset import Data, is_readable, may_hold, undecoded
from ..data.task import Task
from ..tokens.encoder import Encoder
from ..tokens.render import ProcessingClass


_SAMPLE = 256  # rows
_TWINS = 0.999  # the cosine from which two rows point the same way
_SKETCH = 64  # the columns on which rows are compared first


def end_of_turn(processing_class: ProcessingClass) -> int | None:
    with suppress(TemplateError, ValueError):
        return get_chat_template_end_of_turn_token_id(processing_class)
    return None


def add_stop_token(model: PreTrainedModel, token_id: int | None) -> None:
    """Make the saved model stop there, as well as where it stopped before."""
    known = model.generation_config.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if token_id is not None and token_id not in known:
        model.generation_config.eos_token_id = [*known, token_id]


def add_special_tokens(
    model: PreTrainedModel, processing_class: ProcessingClass, tokens: list[str] | None
) -> list[int]:
    """Add the tokens that the vocabulary lacks, and return their ids."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    lacking = [token for token in dict.fromkeys(tokens) if token not in tokenizer.get_vocab()] if tokens else []
    tokenizer.add_tokens(list(tokens or ()), special_tokens=True)
    if lacking and len(tokenizer) > model.config.get_text_config().vocab_size:
        if not isinstance(model.get_input_embeddings(), nn.Embedding):
            raise ValueError(f"{lacking} cannot be added while an adapter is on the embedding. Run `trl merge` first.")
        model.resize_token_embeddings(len(tokenizer))
    return tokenizer.convert_tokens_to_ids(lacking)


def _dead_rows(layer: Any, tokens: list[int]) -> tuple[set[int], set[int]]:
    """Those of `tokens` whose row is all but zero, and those whose row points the same way as another."""
    weight, twins = layer.weight.detach(), set()
    ids = torch.tensor([token for token in tokens if token < len(weight)], dtype=torch.long, device=weight.device)
    norms = torch.linalg.vector_norm(weight, dim=1).float()
    sketch = F.normalize(weight[:, :_SKETCH].float(), dim=1)
    for chunk in ids.split(256):
        nearness = (sketch[chunk] @ sketch.T).scatter_(1, chunk[:, None], 0)
        cosines = F.cosine_similarity(weight[chunk].float(), weight[nearness.argmax(1)].float(), eps=1e-20)
        twins.update(chunk[cosines >= _TWINS].tolist())
    return set(ids[norms[ids] < 1e-3 * norms.median()].tolist()), twins


def _sampled_tokens(dataset: Data, encoder: Encoder) -> tuple[set[int], set[int]]:
    """The tokens of a sample of rows, and those among them that the model is taught to write."""
    seen: set[int] = set()
    trained: set[int] = set()
    if isinstance(dataset, Dataset):
        sample = dataset.select(np.unique(np.linspace(0, len(dataset) - 1, _SAMPLE).astype(int)).tolist())
    else:  # a stream may not be readable twice
        sample = dataset.take(1)
    for row in undecoded(sample).with_format(None):
        if "input_ids" in row:
            seen.update(row["input_ids"])
            trained.update(row.get("labels", row["input_ids"]))
            continue
        own = replace(encoder, task=Task.DPO) if "chosen" in row and encoder.task is Task.KTO else encoder
        preferred = own.whole([row])[0].sequences[0]
        seen.update(preferred.ids)
        if row.get("label") is not False:
            trained.update(np.array(preferred.ids)[preferred.trained].tolist())
    media = set(encoder.renderer.media_ids)
    return seen - media, trained & seen - media


def _unlearnable(model: PreTrainedModel, dataset: Data, encoder: Encoder) -> set[int]:
    renderer = encoder.renderer
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if not is_readable(dataset) or any(layer is None or layer.weight.is_meta for layer in layers):
        return set()
    if not layers[1].weight.is_floating_point():  # quantized
        return set()
    seen: set[int] = set()
    trained: set[int] = set()
    with suppress(ValueError):  # preparation names the row
        seen, trained = _sampled_tokens(dataset, encoder)
    added = renderer.tokenizer.get_added_vocab()
    with maybe_gather_lm_head_ctx(*(layer.weight for layer in layers if hasattr(layer.weight, "ds_id"))):
        (unseen, alike), of_head = (_dead_rows(layer, [*seen, *added.values()]) for layer in layers)
    # A model writes a token by the head's row, so it has learnt one whose embedding only resembles another's
    unlearnt = unseen.union(*of_head)
    dead = unlearnt | alike
    # The sample may miss a rare one
    rare = {text: token for text, token in added.items() if token in dead - seen - set(renderer.media_ids)}
    if rare and isinstance(dataset, Dataset):
        trained |= _held_tokens(dataset, rare)
    return dead & (seen | trained) if unlearnt & trained else set()


def _held_tokens(dataset: Dataset, tokens: dict[str, int]) -> set[int]:
    """Those of `tokens` whose text is in the rows. A model need not learn to write what it is taught to avoid."""
    columns = set(dataset.column_names) - {"rejected"}
    patterns = {f"\\Q{text}\\E": token for text, token in tokens.items()}
    if not may_hold(dataset, columns, "|".join(patterns)):
        return set()
    if "label" in columns:
        dataset = dataset.select([number for number, label in enumerate(dataset["label"]) if label is not False])
    return {token for pattern, token in patterns.items() if may_hold(dataset, columns, pattern)}


def _grown_rows(model: PreTrainedModel) -> range:
    """The rows that the embedding has gained since it was loaded."""
    size = model.config.get_text_config().vocab_size
    with suppress(OSError, ValueError):
        place = {"revision": getattr(model, "base_revision", None), "local_files_only": True}
        saved = AutoConfig.from_pretrained(model.name_or_path, trust_remote_code=False, **place)
        return range(saved.get_text_config().vocab_size, size)
    return range(0)


def _trained_rows(layer: nn.Module) -> set[int]:
    indices = getattr(layer._modules.get("token_adapter"), "token_indices", {})
    return {token for tokens in indices.values() for token in tokens}


def _with_rows(model: PreTrainedModel, config: Any, tokens: list[int], is_sharded: bool) -> Any:
    """Return `config`, or a copy that trains `tokens` in each of the two layers that it does not train already."""
    model = model.get_base_model() if is_peft_model(model) else model
    paths = {module: path for path, module in model.named_modules()}
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    names = [paths[layer].rpartition(".")[2] for layer in layers]
    is_whole = [
        name in (config.modules_to_save or ()) or "modules_to_save" in layer._modules
        for name, layer in zip(names, layers, strict=True)
    ]
    is_tied = len(layers) == 2 and model.config.get_text_config().tie_word_embeddings
    config = copy.deepcopy(config)
    has_lora = not isinstance(config.target_modules, str) and names[0] in (config.target_modules or ())
    if has_lora:
        raise ValueError(
            f"Some tokens' rows have to be trained, which does not go with a LoRA on `{names[0]}`. Move it from "
            "`target_modules` to `modules_to_save`."
        )
    if is_sharded or any(is_whole):
        config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), *names]))
        config.trainable_token_indices = None
        return config
    given = config.trainable_token_indices or {}
    given = given if isinstance(given, dict) else {names[0]: given}
    given = {key.rpartition(".")[2]: value for key, value in given.items()}
    for name in names[:1] if is_tied else names:
        given[name] = sorted({*given.get(name, ()), *tokens})
    config.trainable_token_indices = given
    return config


def train_new_tokens(
    model: PreTrainedModel,
    peft_config: Any,
    dataset: Data,
    encoder: Encoder,
    args: TrainingArguments,
    added: list[int],
    findings: Findings,
) -> Any:
    """Return a `peft_config` that also trains the rows of the tokens that are new, or that the model never learnt."""
    if not hasattr(peft_config, "peft_type") and not is_peft_model(model):
        return peft_config
    renderer = encoder.renderer
    embedding = model.get_input_embeddings()
    tokens = {*added, *_unlearnable(model, dataset, encoder)}
    if "modules_to_save" not in embedding._modules:
        tokens |= set(_grown_rows(model)) - _trained_rows(embedding)
    if not tokens:
        return peft_config
    names = renderer.tokenizer.convert_ids_to_tokens(
        [token for token in sorted(tokens) if token < len(renderer.tokenizer)]
    )
    named = ", ".join(names[:8]) + (f" and {len(tokens) - 8:,} more" if len(tokens) > 8 else "")
    if not hasattr(peft_config, "trainable_token_indices"):
        if "modules_to_save" not in embedding._modules and tokens - _trained_rows(embedding):
            findings.add(
                Fault("tokens_unlearnable", f"The model has never learnt {named}. Give a new LoRA (--use_peft).")
            )
        return peft_config
    has_zero3 = args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3
    is_sharded = bool(args.fsdp) or os.environ.get("ACCELERATE_USE_FSDP") == "true" or has_zero3
    whole = "the whole embedding and head, whose shards cannot be told apart by row,"
    what = whole if is_sharded else "their embedding rows"
    warn(f"The model has never learnt {named}, so {what} are trained beside the LoRA.")
    return _with_rows(model, peft_config, sorted(tokens), is_sharded)
