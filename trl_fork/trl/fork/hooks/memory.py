"""What all trainers that run in passes share: measuring a budget, and explaining a failure."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from accelerate.utils import is_peft_model
from datasets import Dataset
from packaging.version import Version
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer

from ..common.escaping import warn
from ..common.isolation import forked_rng
from ..compute.passes.auto import Probe
from ..compute.passes.budget import is_out_of_memory
from ..compute.passes.cutting import Cutter
from ..compute.passes.failures import longest_row, too_long, what_to_lower
from ..compute.passes.inference import inference_of
from ..compute.passes.running import Passes, RowTooLong
from ..compute.sharing.parts import plain
from ..data.layouts.storage import Data


_FOR_THE_LOSS = ("label", "shift_labels", "completion_mask", "margin", "ref_", "KL_")


def _general_obstacle(trainer: Trainer, policy: PreTrainedModel) -> str | None:
    args = trainer.args
    if any(word in args.optim for word in ("layerwise", "lomo")):
        return f"`optim={args.optim.value!r}` steps within each backward pass"
    if getattr(trainer, "padding_free", False) or getattr(args, "packing", False):
        return "`packing` and `padding_free` join a micro-batch's rows into one"
    if args.neftune_noise_alpha is not None:
        return "NEFTune scales its noise by a micro-batch's padded length"
    if is_peft_model(policy) and policy.active_peft_config.is_prompt_learning:
        return "the adapter adds virtual tokens"
    parallelism = trainer.accelerator.parallelism_config
    if parallelism and (parallelism.cp_enabled or parallelism.sp_enabled):
        return "context and sequence parallelism cut a micro-batch up themselves"
    if trainer.is_deepspeed_enabled and args.gradient_accumulation_steps == 1:
        import deepspeed

        plugin = trainer.accelerator.state.deepspeed_plugin
        offloads = plugin.hf_ds_config.get_value("zero_optimization.offload_optimizer.device", "none") != "none"
        if offloads and plugin.zero_stage < 3 and Version(deepspeed.__version__) < Version("0.19.0"):
            return "DeepSpeed before 0.19.0 keeps only the last pass with `offload_optimizer` and no accumulation"
    return None


def passes_for(trainer: Trainer, policy: PreTrainedModel, obstacle: str | None = None) -> Passes:
    """`obstacle` says why the trainer's loss cannot be split, if it cannot."""
    passes = Passes(trainer.accelerator, inference_of(trainer))
    passes.obstacle = obstacle or _general_obstacle(trainer, policy)
    passes.can_split = passes.obstacle is None
    if passes.obstacle and trainer.args.max_tokens_per_pass == "auto":
        warn(f"Each micro-batch runs whole, since {passes.obstacle}.")
    elif passes.obstacle and trainer.args.max_tokens_per_pass:
        raise ValueError(f"`max_tokens_per_pass` would not be exact: {passes.obstacle}. Leave it unset.")
    return passes


def _longest_inputs(trainer: Trainer, probe: Probe, number: int) -> dict[str, Tensor]:
    """Return the model's inputs for a row of the train dataset, with a completion of full length if it is a prompt."""
    dataset = trainer.train_dataset.select([number])
    new_tokens = getattr(trainer.args, "response_length", None) or getattr(trainer.args, "max_completion_length", 0)
    if not hasattr(trainer.args, "max_length"):
        (row,) = dataset.select_columns([name for name in ("input_ids", "prompt") if name in dataset.column_names])
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        prompt = row.get("input_ids") or tokenizer.encode(str(row.get("prompt", "")))
        return probe.text(len(prompt) + (new_tokens or 0))
    with forked_rng(trainer.args.device):
        batch = trainer.data_collator(list(trainer._remove_unused_columns(dataset)))
    return {name: value for name, value in batch.items() if not name.startswith(_FOR_THE_LOSS)}


class Memory:
    """`forward` runs the trainer's wrapped model on some inputs, as `Probe` says."""

    def __init__(self, trainer: Trainer, passes: Passes, forward: Callable[[dict[str, Tensor]], Tensor]) -> None:
        self.trainer, self.passes = trainer, passes
        self.policy: nn.Module = getattr(trainer, "policy_model", trainer.model)
        self.probe = Probe(passes, trainer.model_wrapped, plain(self.policy).config.get_text_config(), forward)

    def choose_budget(self) -> None:
        """Measure a budget, if that was asked for and no checkpoint has brought one."""
        trainer, passes = self.trainer, self.passes
        if trainer.args.max_tokens_per_pass != "auto" or passes.budget.training is not None or not passes.can_split:
            return
        inputs = cutter = None
        if isinstance(trainer.train_dataset, Dataset) and trainer.train_dataset.format["type"] != "custom":
            inputs = _longest_inputs(trainer, self.probe, longest_row(trainer.train_dataset))
            cutter = Cutter.of([inputs], self.policy) if "attention_mask" in inputs else None
        self.probe.choose_budget(trainer.optimizer, inputs, cutter)

    @contextmanager
    def naming_long_rows(self, whole_dataset: Data) -> Iterator[None]:
        """`whole_dataset` has the user's row numbers."""
        try:
            yield
        except RowTooLong as failure:
            tokenizer = getattr(self.trainer.processing_class, "tokenizer", self.trainer.processing_class)
            cuts_rows = hasattr(self.trainer.args, "max_length")
            setting = "`max_length={}`" if cuts_rows else "a shorter limit for the completions, or shorten the prompts"
            failure.args = (
                too_long(failure, self.probe.longest_that_fits(failure), whole_dataset, tokenizer, setting),
            )
            raise


@contextmanager
def advising(trainer: Trainer, passes: Passes | None) -> Iterator[None]:
    """Add the setting to change to any lack of memory that ends the block."""
    try:
        yield
    except RuntimeError as error:
        if passes is not None and is_out_of_memory(error) and not isinstance(error, RowTooLong):
            can_repeat = passes.processes.can_repeat_step(trainer.model_wrapped)
            if not getattr(error, "__notes__", None):
                error.add_note(what_to_lower(passes.budget.training, passes.obstacle, can_repeat))
        raise
