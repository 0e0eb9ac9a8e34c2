"""
Train a new LoRA on top of an earlier one.

Two LoRAs are exactly one whose rank is the sum of theirs: B₁A₁ + B₂A₂ = [B₁ B₂][A₁; A₂]. So the model gets that one
adapter, and the earlier part of it gets no gradient. Whatever then saves, resumes, shards or merges the adapter needs to
know nothing of this.
"""

import copy
import re
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn

from .saving import remember_start


if TYPE_CHECKING:
    from peft import PeftModel


# The fields of `LoraConfig` that the joint adapter accounts for. Any other that is set is refused.
_CARRIED = {
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "inference_mode", "runtime_config"),
}
_TAKEN_FROM_BASE = ("pissa", "olora", "corda", "astra", "lora_ga")  # initializations


@dataclass
class _Factors:
    """The update of one layer is `scaling * b @ a`."""

    a: Tensor
    b: Tensor
    scaling: float


class _Hold:
    """Gives some of a weight no gradient. As a forward pre-hook it hooks the weight anew, since FSDP replaces it."""

    def __init__(self, owner: nn.Module, name: str, places: list[int] | slice, axis: int = 0) -> None:
        self.owner, self.name, self.index = owner, name, (slice(None),) * axis + (places,)
        owner.register_forward_pre_hook(self)
        self()

    def _zeroed(self, gradient: Tensor) -> Tensor:
        if self.index == (slice(None),):
            return torch.zeros_like(gradient)
        gradient = gradient.clone()
        gradient[self.index] = 0
        return gradient

    @torch.compiler.disable
    def _hook(self, weight: Any) -> None:
        weight.register_hook(self._zeroed)
        weight.is_held = True

    def __call__(self, *args: object) -> None:
        weight = getattr(self.owner, self.name)
        if weight.requires_grad and not hasattr(weight, "is_held"):
            self._hook(weight)


def is_taken_from_base(config: Any) -> bool:
    """Whether an adapter starts as a part of the base's weights, which those then lack."""
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(_TAKEN_FROM_BASE)


def _layers(model: "PeftModel") -> dict[str, Any]:
    from peft.tuners.lora import LoraLayer

    return {name: layer for name, layer in model.get_base_model().named_modules() if isinstance(layer, LoraLayer)}


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"The model has an adapter already, and only two plain LoRAs can be stacked: {reason}. Leave out `peft_config` "
        "(or --use_peft) to train that adapter on, or run `trl merge` and start from its result."
    )


def _refuse_unless_plain(config: Any) -> None:
    from peft import LoraConfig

    if not isinstance(config, LoraConfig) or config.peft_type != "LORA":
        _refuse(f"one is a {type(config).__name__}")
    if config.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        _refuse(f"one has `init_lora_weights={config.init_lora_weights!r}`")
    default = LoraConfig()
    for name in (field.name for field in fields(config) if field.name not in _CARRIED):
        value = getattr(config, name)
        if value and value != getattr(default, name, None):
            _refuse(f"one has `{name}={value!r}`")


def _token_layers(model: "PeftModel") -> dict[str, Any]:
    """The layers that have trainable rows of their own."""
    modules = model.get_base_model().named_modules()
    layers = {path: module.token_adapter for path, module in modules if "token_adapter" in module._modules}
    return {path: layer for path, layer in layers.items() if layer.tied_adapter is None}


def _token_rows(model: "PeftModel") -> dict[str, list[int]]:
    return {path: list(layer.token_indices[model.active_adapter]) for path, layer in _token_layers(model).items()}


def _whole_modules(model: "PeftModel") -> dict[str, nn.Module]:
    """The modules that are trained as a whole."""
    modules = model.get_base_model().named_modules()
    return {
        path: module.modules_to_save[model.active_adapter]
        for path, module in modules
        if "modules_to_save" in module._modules
    }


def _factors(model: "PeftModel") -> dict[str, _Factors]:
    name, result = model.active_adapter, {}
    for path, layer in _layers(model).items():
        if name in layer.lora_embedding_A or (name in layer.lora_A and not isinstance(layer.lora_A[name], nn.Linear)):
            raise ValueError(f"A LoRA on `{path}` cannot be stacked. Run `trl merge`, and start from its result.")
        if name in layer.lora_A:
            result[path] = _Factors(
                layer.lora_A[name].weight.data, layer.lora_B[name].weight.data, layer.scaling[name]
            )
    return result


def _joint_config(earlier: Any, new: Any, parts: dict[str, list[_Factors]]) -> Any:
    config = copy.deepcopy(new)
    ranks = {path: sum(len(part.a) for part in stack) for path, stack in parts.items()}
    # The new part keeps its scaling, and so its effective learning rate
    alphas = {path: ranks[path] * stack[-1].scaling for path, stack in parts.items()}
    largest = max(ranks, key=ranks.__getitem__)
    config.r, config.lora_alpha, config.use_rslora = ranks[largest], alphas[largest], False
    config.rank_pattern = {re.escape(path): rank for path, rank in ranks.items() if rank != config.r}
    config.alpha_pattern = {re.escape(path): alpha for path, alpha in alphas.items() if alpha != config.lora_alpha}
    config.target_modules, config.exclude_modules = set(parts), None
    config.layers_to_transform = config.layers_pattern = None
    config.modules_to_save = sorted({*(earlier.modules_to_save or ()), *(new.modules_to_save or ())}) or None
    config.revision = earlier.revision
    if hasattr(earlier, "ensure_weight_tying"):
        config.ensure_weight_tying = earlier.ensure_weight_tying or new.ensure_weight_tying
    return config


def _is_tied(model: "PeftModel") -> bool | None:
    """Whether the head and the embedding are one weight, or `None` if the adapter trains neither as a whole."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    if not any("modules_to_save" in layer._modules for layer in layers if layer is not None):
        return None
    return layers[1] is not None and layers[0].weight is layers[1].weight


def _unloaded(model: "PeftModel") -> Any:
    """The base as it was. PEFT would leave the trained copies of `modules_to_save` in it."""
    base = model.get_base_model()
    originals = {path: base.get_submodule(path).original_module for path in _whole_modules(model)}
    base = model.unload()
    for path, module in originals.items():
        base.set_submodule(path, module)
    return base


def _stacked(model: "PeftModel", new_config: Any) -> Any:
    import peft

    earlier_config = model.active_peft_config
    for config in (earlier_config, new_config):
        _refuse_unless_plain(config)
    earlier, earlier_rows, earlier_tie = _factors(model), _token_rows(model), _is_tied(model)
    earlier_tokens = {
        path: layer.trainable_tokens_delta[model.active_adapter] for path, layer in _token_layers(model).items()
    }
    weights = peft.get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    others = {name: weight for name, weight in weights.items() if ".lora_" not in name and "token_adapter" not in name}
    base = _unloaded(model)
    trial = peft.get_peft_model(base, copy.deepcopy(new_config))  # PEFT finds the layers, and draws A
    _refuse_unless_plain(trial.active_peft_config)  # it may have turned to a mixture's experts
    new, new_rows, new_whole = _factors(trial), _token_rows(trial), set(_whole_modules(trial))
    parts = {path: [part[path] for part in (earlier, new) if path in part] for path in earlier | new}
    rows = {
        path: list(dict.fromkeys(earlier_rows.get(path, []) + new_rows.get(path, [])))
        for path in earlier_rows | new_rows
    }
    config = _joint_config(earlier_config, new_config, parts)
    config.trainable_token_indices = rows or None
    ends = {
        name
        for name, module in trial.get_base_model().named_modules()
        if module in (trial.get_input_embeddings(), trial.get_output_embeddings())
    }
    is_whole = any(path.endswith(name) for path in ends for name in config.modules_to_save or ())
    if rows and is_whole:
        _refuse("one trains single tokens, and one has the embedding or the head in `modules_to_save`")
    model = peft.get_peft_model(_unloaded(trial), config)
    if earlier_tie is not None and _is_tied(model) != earlier_tie:
        _refuse("they differ in `ensure_weight_tying`")

    own = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    peft.set_peft_model_state_dict(model, own | others)
    for path, layer in _layers(model).items():
        a, b = layer.lora_A["default"], layer.lora_B["default"]
        a.weight.data.copy_(torch.cat([part.a for part in parts[path]]))
        b.weight.data.copy_(torch.cat([part.b * (part.scaling / layer.scaling["default"]) for part in parts[path]], 1))
        if path in earlier:
            _Hold(a, "weight", slice(len(earlier[path].a)))
            _Hold(b, "weight", slice(len(earlier[path].a)), axis=1)

    holds = []
    for path, layer in _token_layers(model).items():
        if path in earlier_tokens:
            layer.trainable_tokens_delta["default"].data[: len(earlier_rows[path])] = earlier_tokens[path].data
            fixed = [place for place, token in enumerate(rows[path]) if token not in new_rows.get(path, ())]
            holds.append(_Hold(layer.trainable_tokens_delta, "default", fixed))
    whole = _whole_modules(model)
    trained = {id(weight) for path in new_whole for weight in whole[path].parameters()}
    for owner in (owner for module in whole.values() for owner in module.modules()):
        names = [name for name, weight in owner.named_parameters(recurse=False) if id(weight) not in trained]
        holds += [_Hold(owner, name, slice(None)) for name in names]
    for hold in holds:  # the fused LM head reads a weight without calling its module
        model.get_input_embeddings().register_forward_pre_hook(hold)
    model.asked_targets = new_config.target_modules
    return model


def _keeping_ties(model: Any, config: Any) -> Any:
    """PEFT would train a tied embedding and head as two copies, of which some converters read only one."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = {path.rpartition(".")[2] for path, module in model.named_modules() if module in ends}
    is_tied = not is_peft_model(model) and ends[1] is not None and ends[0].weight is ends[1].weight
    if is_tied and hasattr(config, "ensure_weight_tying") and names <= set(config.modules_to_save or ()):
        config = copy.deepcopy(config)
        config.ensure_weight_tying = True
    return config


def _with_targets(model: Any, config: Any) -> Any:
    """PEFT has default layers only for the models that it lists. Any other gets all of its language model's."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as listed

    has_targets = config.peft_type != "LORA" or config.target_modules or config.target_parameters
    if has_targets or model.config.model_type in listed:
        return config
    base = model.get_base_model() if is_peft_model(model) else model
    own, config = set(base.get_decoder().modules()) - {base.get_output_embeddings()}, copy.deepcopy(config)
    paths = [path for path, module in base.named_modules() if module in own and isinstance(module, nn.Linear)]
    config.target_modules = {path.removesuffix(".base_layer") for path in paths if ".lora_" not in path} or None
    return config


def continue_adapter(model: "PeftModel", peft_config: Any) -> tuple[Any, Any]:
    """
    Return the model and the `peft_config` that a trainer goes on with.

    Where the new adapter needs our care, it is already on the returned model, and the config is `None`. The trainer then
    takes a copy of that adapter as its reference.
    """
    if not hasattr(peft_config, "peft_type"):
        return model, peft_config
    peft_config = _with_targets(model, _keeping_ties(model, peft_config))
    if is_peft_model(model):
        return _stacked(model, peft_config), None
    if revision := vars(model).get("base_revision"):
        peft_config = copy.deepcopy(peft_config)
        peft_config.revision = peft_config.revision or revision
    # LoftQ quantizes the base too, so its start cannot be subtracted. PEFT repeats it on loading.
    if is_taken_from_base(peft_config):
        import peft

        return remember_start(peft.get_peft_model(model, peft_config)), None
    return model, peft_config
