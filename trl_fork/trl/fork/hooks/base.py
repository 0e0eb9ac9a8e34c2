"""The mixin of every trainer: each `train()` is a watched `Run`, which stops before it breaks the weights."""

import inspect
import math
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
import transformers
from accelerate.utils import gather_object, is_peft_model
from transformers import PreTrainedModel, Trainer

from ..adapters.saving import restore_stack
from ..checkpoints.claim import Claim, chosen_folder, start_of
from ..checkpoints.finite import refuse_broken_update, refuse_broken_weights
from ..checkpoints.folder import RUN_FILE, OutputFolder, read_json
from ..checkpoints.optimizer import restoring_optimizer
from ..checkpoints.record import RunRecord, data_digest, sample_digest, settings_of, weights_digest
from ..checkpoints.run import Run
from ..checks.labels.overlap import find_overlap
from ..checks.run.setup import setup_faults
from ..checks.run.watch import Rollout, RunWatch
from ..common.findings import Finding, Findings, refuse
from ..common.isolation import on_first_process, swapped
from ..common.origins import listed
from ..compute.passes.failures import origins_of
from ..data.dataset import Data, by_name
from .defaults import choose_rate, keep_adapter_in_float32, set_default_rate
from .saving import SavingHooks


_OVERLAP_SECONDS = 1.0
_NO_MEAN = re.compile(r"time$|_per_second$|num_|(^|[/_])(min|max)([/_]|$)")


def idle_overrides(trainer_class: type) -> list[str]:
    """Return trl's private methods that call `super()` for a method of their name, which no base class has."""
    classes, idle = trainer_class.__mro__, []
    for place, owner in enumerate(classes):
        for name, method in vars(owner).items() if owner.__module__.startswith("trl.") else ():
            if not (name.startswith("_") and inspect.isfunction(method)):
                continue
            calls_base = {"super", name} <= set(inspect.unwrap(method).__code__.co_names)
            if calls_base and not any(name in vars(base) for base in classes[place + 1 :]):
                idle.append(name)
    return idle


@cache
def refuse_idle_overrides(trainer_class: type) -> None:
    if names := idle_overrides(trainer_class):
        raise RuntimeError(
            f"transformers {transformers.__version__} has no {', '.join(f'`Trainer.{name}`' for name in names)}, so what "
            "this fork adds there would not run. Install a version that docs/install.md lists."
        )


def whole_dataset(trainer: Trainer, dataset: Data) -> Data:
    """Return one of a trainer's datasets with no row dropped, and with each row's origin."""
    rows = getattr(trainer, "_trl_rows", None)
    prepared = rows and rows.preparation_of(dataset)
    return prepared.whole if prepared else dataset


def _reference_digest(trainer: Trainer) -> dict[str, str]:
    """
    Return a hash of the weights that no checkpoint has: the reference model's, or those of an adapter's base.

    The key says how the weights are held, since only those that are held alike can be compared.
    """
    has_reference = (
        hasattr(trainer, "ref_model") and getattr(trainer, "beta", 0) != 0 and not is_peft_model(trainer.model)
    )
    policy = getattr(trainer, "policy_model", trainer.model)
    if not (has_reference or is_peft_model(policy)) or getattr(trainer.args, "sync_ref_model", False):
        return {}
    model = policy if is_peft_model(policy) or trainer.ref_model is None else trainer.ref_model
    shards = trainer.args.world_size if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled else 0
    form = f"{type(model).__name__} in {next(model.parameters()).dtype} and {shards} shards"
    return {form: gather_object([weights_digest(model)])[0]}


def record_of(trainer: "BaseHooks") -> RunRecord:
    if trainer._trl_reference is None:  # the policy stands in for the reference only until it is trained
        trainer._trl_reference = _reference_digest(trainer)
    model: PreTrainedModel = getattr(trainer, "policy_model", trainer.model)
    settings, dataset = settings_of(trainer.args, model), trainer.train_dataset
    return RunRecord(settings, sample_digest(dataset), trainer._trl_reference, data_digest(dataset))


def _new_run(trainer: "BaseHooks", asked: str | Path | bool | None) -> Run:
    args, last = trainer.args, trainer._trl_last_run
    if last is None or asked:
        args.output_dir = on_first_process(lambda: chosen_folder(args.output_dir, asked, trainer._trl_default_folder))
    folder = OutputFolder(Path(args.output_dir))
    start = on_first_process(lambda: start_of(asked, folder))
    if start is not None and (rate := read_json(start / RUN_FILE).get("settings", {}).get("learning_rate")):
        set_default_rate(args, rate)
    claim = Claim(args, trainer._trl_inputs, start, last.name if last is not None and last.has_folder else None)
    return Run(trainer, record_of(trainer), claim)


@contextmanager
def running(trainer: "BaseHooks", resume_from_checkpoint: str | Path | bool | None) -> Iterator[Run]:
    refuse_idle_overrides(cast(type, type(trainer)))
    run, args = _new_run(trainer, resume_from_checkpoint), trainer.args
    trainer._trl_check()
    run.compare_with_start()
    with ExitStack() as stack:
        if not trainer._trl_is_command:  # which has yet to save its model when the run ends
            stack.callback(run.claim.release)
        saves = args.save_strategy != "no" or args.push_to_hub or trainer._trl_is_command
        if saves and not trainer.hp_search_backend:
            run.take_folder()
        trainer._trl_last_run = run
        trainer.add_callback(run)
        stack.callback(trainer.remove_callback, run)
        stack.enter_context(swapped(trainer, _trl_run=run))
        try:
            yield run
        except Exception as error:
            run.after_failure(error)
            raise


def _rows_of(trainer: Trainer, batches: list[Any]) -> str:
    """Name the rows of a step, or quote them if the dataset holds no tokens."""
    sequences = []
    for batch in (batch for batch in batches if isinstance(batch, Mapping) and "input_ids" in batch):
        masks = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
        sequences += [ids[mask].tolist() for ids, mask in zip(batch["input_ids"], masks, strict=True)]
    origins = origins_of(whole_dataset(trainer, trainer.train_dataset), sequences)
    if origins:
        return f"{listed(origins)} of the train dataset"
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in sequences]
    texts += [str(row.get("prompt")) for batch in batches if isinstance(batch, list) for row in batch]
    return f"the rows that end in {list(dict.fromkeys(text[-60:] for text in texts))[:8]}"


def means_of_sets(trainer: Trainer, sets: object, metrics: dict[str, float], prefix: str) -> dict[str, float]:
    """With several eval sets, give each metric that they all have a value for the whole: its mean, weighted by rows."""
    if not isinstance(sets, dict) or not sets:
        return {}
    wholes = [whole_dataset(trainer, dataset) for dataset in sets.values()]
    rows = [len(whole) if isinstance(whole, Sized) else sum(1 for _ in whole) for whole in wholes]
    first = f"{prefix}_{next(iter(sets))}_"
    means = {}
    for metric in (key.removeprefix(first) for key in metrics if key.startswith(first)):
        values = [metrics.get(f"{prefix}_{name}_{metric}") for name in sets]
        if None not in values and not _NO_MEAN.search(metric):
            means[f"{prefix}_{metric}"] = fmean(cast(list[float], values), rows)
    return means


class BaseHooks(SavingHooks):
    _trl_reference: dict[str, str] | None = None
    _trl_batches: Sequence[Any] = ()  # those of the step

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        weak = weakref.proxy(self)  # so that `del trainer` frees the model at once
        self._trl_watch = RunWatch(weak, lambda: weak._trl_last_rollout())
        if hasattr(self.args, "check_dataset_labels"):
            self.add_callback(self._trl_watch)
        self._trl_has_own_optimizer = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        if not self._trl_has_own_optimizer:
            choose_rate(self._trl_policy, self.args)
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled):  # which keep float32 copies of their own
            keep_adapter_in_float32(self._trl_policy)

    @property
    def _trl_policy(self) -> PreTrainedModel:
        return getattr(self, "policy_model", self.model)

    @cached_property
    def _trl_setup(self) -> Findings:
        """Those of the model and the config."""
        return Findings("eval", getattr(self.args, "accept_label_findings", None) or ())

    @property
    def run_findings(self) -> list[Finding]:
        """What was found in the last `train()`, on the main process, apart from the label check's findings."""
        return [*self._trl_setup.items, *self._trl_watch.findings.items]

    def _trl_row_findings(self) -> list[Findings]:
        """Those of each dataset."""
        return []

    def _trl_check(self) -> None:
        """Stop before the first step if anything is known to be wrong."""
        args, setup = self.args, self._trl_setup
        for findings in self._trl_row_findings():
            findings.first_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        if getattr(args, "check_dataset_labels", False) is False:
            return
        has_copies = self._trl_has_own_optimizer or self.is_deepspeed_enabled or self.is_fsdp_enabled
        for fault in setup_faults(self._trl_policy, args, has_copies):
            setup.add(fault)
        evals = by_name(self.eval_dataset) if self.is_world_process_zero() else {}
        for dataset in evals.values():
            both = whole_dataset(self, self.train_dataset), whole_dataset(self, dataset)
            find_overlap(*both, setup, args, _OVERLAP_SECONDS / len(evals))
        setup.announce()
        refuse([*setup.items, *(item for findings in self._trl_row_findings() for item in findings.items)])

    def _trl_last_rollout(self) -> Rollout | None:
        return None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with running(self, resume_from_checkpoint) as run:
            return super().train(run.start and str(run.start), *args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._trl_batches = ()
        self._trl_batches, count = super().get_batch_samples(*args, **kwargs)
        return self._trl_batches, count

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._get_grad_norm(*args, **kwargs)
        if norm is not None and not math.isfinite(norm):
            refuse_broken_update(self, float(norm), _rows_of(self, list(self._trl_batches)))
        return norm

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: PreTrainedModel | None = None) -> None:
        if self.is_fsdp_enabled or not restore_stack(self.model, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with restoring_optimizer(self, checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if self._trl_run is not None:  # an evaluation draws random numbers, so it belongs just here
            self._trl_run.evaluate_if_due()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        run, step = self._trl_run, self.state.global_step
        if run is not None and run.start is not None:
            run.evaluate_if_due()  # for a run that had no step left
            # `Trainer` divides the sum by the steps since resuming
            share = max(step - self._initial_global_step, 0.001) / max(step - run.first_step, 1)
            self._total_loss_scalar: float = self._total_loss_scalar * share
            self._tr_loss *= share
        self._trl_batches = ()
        refuse_broken_weights(self)
        with swapped(self.args, save_total_limit=None):  # `Trainer` would delete other runs' checkpoints too
            output = super()._finalize_training(*args, **kwargs)
        if run is not None and run.limit == 1 and self.state.best_model_checkpoint is not None:
            run.rotate(1, [self.state.best_model_checkpoint])
        return output
