"""Score and generate in parts: within the budget, and in smaller parts after memory has run out."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, Trainer

from trl.trainer.utils import pad

from ...common.escaping import warn
from ...common.isolation import RandomState, swapped
from ..keeping import Kept
from ..sharing.decoding import shared_generation
from ..sharing.parts import plain
from .calls import Call, CallRows, CannotSplit
from .cutting import Budget, is_out_of_memory
from .processes import is_sharded


# Generation keeps only keys and values, so a token costs about a quarter of a layer's share of what training keeps
_LAYERS_FOR_A_BUDGET = 4


def _draws_of_whole_batch(rows: list[int], size: int, device: torch.device) -> LogitsProcessorList:
    """Give some rows the random numbers that they would get in their whole batch of `size` rows."""

    class Scores(Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is not torch.multinomial:
                return super().__torch_function__(function, types, args, kwargs)
            own = args[0].as_subclass(Tensor)
            whole = own.new_ones(size, own.size(1)).index_copy(0, index, own)
            return function(whole, *args[1:], **kwargs or {})[index]

    index = torch.tensor(rows, device=device)
    return LogitsProcessorList([lambda ids, scores: scores.as_subclass(Scores)])


def _rows_of(inputs: dict[str, Any], model: nn.Module) -> CallRows | None:
    with suppress(CannotSplit):
        return CallRows([Call(inputs)], model)
    return None


@dataclass
class Inference:
    """
    Args:
        in_lockstep (`bool`):
            Whether the weights are sharded. All processes then run as many parts, and none can run one again.
        is_fixed (`Callable`):
            Whether a model is now acting as a reference that never changes, and whose scores are worth keeping.
    """

    budget: Budget
    in_lockstep: bool = False
    is_fixed: Callable[[nn.Module], bool] = lambda model: False
    kept: Kept = field(default_factory=Kept)
    _has_warned = False
    _is_in_part = False

    def all_can_split(self, can_split: bool) -> bool:
        return all(gather_object([can_split])) if self.in_lockstep else can_split

    def _in_step(self, parts: list[list[int]]) -> list[list[int]]:
        """Add empty parts, to have as many as any other process."""
        most = max(gather_object([len(parts)])) if self.in_lockstep else 0
        return parts + [[]] * (most - len(parts))

    def _give_way(self, error: RuntimeError, rows: int, length: int) -> None:
        """Raise `error`, unless it is a lack of memory that smaller parts may mend."""
        if not is_out_of_memory(error):
            raise error
        if self.in_lockstep:
            error.add_note("With sharded weights, a batch cannot be run again. Set or lower `max_tokens_per_pass`.")
        elif rows == 1:
            error.add_note(f"A row of {length:,} tokens does not fit even alone and without gradients. Shorten it.")
        if rows == 1 or self.in_lockstep:
            raise error
        if not self._has_warned:
            warn(
                "Memory ran out without gradients, so such batches now run in smaller parts. The results are the same."
            )
        self._has_warned = True

    def score(
        self,
        rows: CallRows,
        numbers: list[int],
        model: nn.Module,
        device: torch.device,
        forward: Callable[..., Any] | None = None,
    ) -> Any:
        """Run the rows `numbers`, which keep the outputs. Return the outputs of the last part."""
        # Only a sharded model needs its wrapper. DDP's would make the processes wait for each other.
        forward = forward or (model if self.in_lockstep else plain(model))
        keys = {number: rows.key(number) for number in numbers} if self.is_fixed(model) else {}
        known = {number: self.kept[key] for number, key in keys.items() if key in self.kept}
        outputs = self._score(rows, set(numbers) - known.keys(), model, device, forward)
        for number in sorted(keys.keys() - known.keys()):
            self.kept.add(keys[number], rows.outputs["log_probs"][number, : rows.widths[number] - 1])
        if known:
            rows.keep("log_probs", torch.tensor(list(known)), pad(list(known.values())).to(device))
        return outputs

    def _score(
        self, rows: CallRows, left: set[int], model: nn.Module, device: torch.device, forward: Callable[..., Any]
    ) -> Any:
        outputs = None
        while True:
            passes = rows.cutter.cut([[number] for number in sorted(left)], self.budget.scoring or 2**62)
            for number, part in enumerate(self._in_step([item.rows for item in passes])):
                try:
                    with torch.no_grad(), swapped(self, _is_in_part=True):
                        outputs = rows.run(part, model, forward, device, self.budget.scoring or 0)
                except RuntimeError as error:
                    self._give_way(error, len(part), max((len(rows.cutter.keys[row]) for row in part), default=0))
                    self.budget.scoring = max(passes[number].size // 2, 1)
                    break
                left -= set(part)
            else:
                return outputs
            clear_device_cache(garbage_collection=True)

    def _forward(self, model: PreTrainedModel, forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        is_scoring = inputs.get("fused_lm_head") or "SequenceClassification" in type(model).__name__
        if args or not is_scoring or torch.is_grad_enabled() or self._is_in_part:
            return forward(*args, **inputs)
        if self.budget.scoring is None:
            try:
                return forward(**inputs)
            except RuntimeError as error:
                rows = _rows_of(inputs, model) if is_out_of_memory(error) else None
                if rows is None:
                    raise
                self._give_way(error, len(rows), inputs["input_ids"].size(1))
                self.budget.scoring = max(inputs["input_ids"].numel() // 2, 1)
            clear_device_cache(garbage_collection=True)
        rows = _rows_of(inputs, model)
        if not self.all_can_split(rows is not None) or rows is None:
            return forward(**inputs)
        last = self.score(rows, list(range(len(rows))), model, inputs["input_ids"].device, forward)
        if last is None:  # every row was known
            return SimpleNamespace(**rows.answer(rows.rows[0][0]))
        outputs = {name: value for name, value in rows.answer(rows.rows[0][0]).items() if name in last}
        if "log_probs" in outputs:
            outputs["loss"] = -outputs["log_probs"].sum() / outputs["label_mask"].sum().clamp(min=1)
        return type(last)(**outputs)

    @contextmanager
    def scoring(self, *models: Any) -> Iterator[None]:
        """Split the calls in which `models` score rows without gradients, whoever makes them."""
        # An adapter that adds virtual tokens hands its base model embeddings, and those calls are not split
        inner = dict.fromkeys(plain(model) for model in models if isinstance(model, nn.Module))
        with ExitStack() as stack:
            for model in (model for model in inner if isinstance(model, PreTrainedModel)):
                forward = functools.wraps(model.forward)(functools.partial(self._forward, model, model.forward))
                stack.enter_context(swapped(model, forward=forward))
            yield

    def _generation_parts(self, rows: CallRows, model: PreTrainedModel, length: int) -> list[list[int]]:
        """`length` is the most tokens that a row will have."""
        layers = model.config.get_text_config().num_hidden_layers
        prefill = self.budget.scoring and self.budget.scoring * max(layers // _LAYERS_FOR_A_BUDGET, 1)
        most = len(rows) if self.budget.cached is None else max(self.budget.cached // length, 1)
        passes = rows.cutter.cut([[number] for number in range(len(rows))], prefill or 2**62)
        return [item.rows[start : start + most] for item in passes for start in range(0, len(item.rows), most)]

    def _generate_parts(
        self,
        rows: CallRows,
        parts: list[list[int]],
        run: Callable[..., Tensor],
        config: GenerationConfig,
        device: torch.device,
    ) -> Tensor:
        """
        Generate for a batch in parts.

        Each part starts from the same random state, and the one that runs longest leaves its state behind.
        """
        start = end = RandomState(device)
        sequences: dict[int, Tensor] = {}
        width = 0
        for part in parts:
            start.restore()
            draws = _draws_of_whole_batch(part, len(rows), device) if config.do_sample and part else None
            output = run(**rows.batch(part or [0], device), logits_processor=draws)
            sequences |= dict(zip(part, output, strict=False))
            if part and output.size(1) > width:
                width, end = output.size(1), RandomState(device)
        end.restore()
        pad_id = config.pad_token_id or 0
        return torch.stack([F.pad(ids, (0, width - len(ids)), value=pad_id) for _, ids in sorted(sequences.items())])

    def _generate(
        self, model: PreTrainedModel, generate: Callable[..., Any], config: GenerationConfig, **inputs: Any
    ) -> Any:
        def run(**part: Any) -> Tensor:
            with shared_generation(model, config):
                return generate(**part)

        ids = inputs["input_ids"]
        length = ids.size(1) + (config.max_new_tokens or 0)
        is_one_each = (config.num_return_sequences or 1) == 1 and not (
            config.do_sample and (config.num_beams or 1) > 1
        )
        can_join = is_one_each and not config.return_dict_in_generate
        start = RandomState(ids.device)
        while True:
            has_limit = self.budget.scoring is not None or self.budget.cached is not None
            rows = _rows_of(inputs, model) if has_limit and can_join else None
            parts = [list(range(len(ids)))]
            if has_limit and self.all_can_split(rows is not None) and rows is not None:
                parts = self._in_step(self._generation_parts(rows, plain(model), length))
            try:
                if rows is None or len(parts) == 1:
                    return run(**inputs)
                return self._generate_parts(rows, parts, run, config, ids.device)
            except RuntimeError as error:
                if not can_join or (is_out_of_memory(error) and _rows_of(inputs, model) is None):
                    raise
                most = max(map(len, parts))
                self._give_way(error, most, length)
                self.budget.cached = most // 2 * length
            clear_device_cache(garbage_collection=True)
            start.restore()

    @contextmanager
    def generating(self, model: PreTrainedModel, config: GenerationConfig) -> Iterator[None]:
        """Split the calls of `model.generate` with `config`, and have them share prefixes if the model does."""
        with swapped(model, generate=functools.partial(self._generate, model, model.generate, config)):
            yield


def inference_of(trainer: Trainer) -> Inference:
    """Return a trainer's own `Inference`, which keeps its budget. Any `Trainer` can have one."""
    if "_trl_inference" not in vars(trainer):
        setting = getattr(trainer.args, "max_tokens_per_pass", None)
        budget = vars(trainer).setdefault("_trl_checkpointed", {})[f"budget of {setting}"] = Budget.of(setting)
        trainer._trl_inference = Inference(budget, is_sharded(trainer))
    return trainer._trl_inference
