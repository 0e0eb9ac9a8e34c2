"""Add the label check to a trainer."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel

from ..checks.labels.collation import Collator
from ..checks.labels.overlap import find_overlap
from ..checks.labels.report import LabelReport
from ..checks.labels.rules import RowRules, block_length
from ..checks.labels.scan import Scan
from ..checks.labels.token_rules import Subject
from ..checks.labels.watching import Watch
from ..common.findings import Findings
from ..common.isolation import forked_rng, swapped
from ..data.dataset import Data
from ..data.task import Task
from ..tokens.encoder import Encoder
from ..tokens.pipeline import Mode, Prepared
from .rows import encoder_of, named_datasets, pipeline_of, prepare_media


if TYPE_CHECKING:
    from .offline import OfflineHooks


def is_builtin(collator: object) -> bool:
    return collator is None or type(collator).__module__.startswith("trl.trainer.")


def row_rules(
    model: PreTrainedModel, trusts_collator: bool, args: Any, encoder: Encoder, dataset: Data
) -> RowRules | None:
    if args.check_dataset_labels is False:
        return None
    subject = Subject.of(encoder.task, model, encoder.renderer.processing_class, args)
    return RowRules(subject, encoder, block_length(dataset) if encoder.reads_labels else None, trusts_collator)


def _preparation(trainer: "OfflineHooks", name: str, final: Data) -> Prepared:
    """Return how a dataset was prepared. One that was put in place afterwards is taken as it is."""
    if prepared := pipeline_of(trainer).preparation_of(final):
        return prepared
    encoder = encoder_of(trainer, trainer.processing_class, trainer.args)
    return Prepared(Findings.of(trainer.args, name), encoder, None, final, final)


def _collator(trainer: "OfflineHooks") -> Collator:
    trainer._set_signature_columns_if_needed()
    columns = trainer._signature_columns if trainer.args.remove_unused_columns else None
    return Collator(pipeline_of(trainer).task, trainer.data_collator, is_builtin(trainer.data_collator), columns)


def _collated_rules(trainer: "OfflineHooks", prepared: Prepared) -> RowRules | None:
    """Return `None` if the rows were checked ahead, and the collator adds nothing to that."""
    if is_builtin(trainer.data_collator) and prepared.screen is not None:
        return None
    subject = Subject.of(prepared.encoder.task, trainer.model, trainer.processing_class, trainer.args)
    return RowRules(subject, prepared.encoder, block_length(prepared.whole), trusts_collator=False)


def watched(trainer: "OfflineHooks", collate: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Return the train loader's `collate`, with a check of whatever could not be checked ahead."""
    prepared = _preparation(trainer, "train", trainer.train_dataset)
    checks = trainer.args.check_dataset_labels is not False and trainer._name in ("SFT", "DPO", "Reward")
    rules = _collated_rules(trainer, prepared) if checks else None
    if rules is None and prepared.mode is not Mode.BATCHWISE:
        return collate
    findings = prepared.findings
    findings.first_step = trainer.args.train_batch_size * trainer.args.gradient_accumulation_steps
    return Watch(collate, _collator(trainer), rules, findings, prepared.whole)


def _prepared_anew(trainer: "OfflineHooks", dataset: Data, name: str) -> Data:
    args = trainer.args
    with swapped(args, check_dataset_labels=None):
        if trainer._is_vision_dataset:
            return prepare_media(trainer, dataset, trainer.processing_class, args, name)
        options = (args.packing, trainer._formatting_func) if pipeline_of(trainer).task is Task.SFT else ()
        return trainer._prepare_dataset(dataset, trainer.processing_class, args, *options, name)


def _resolve(trainer: "OfflineHooks", dataset: Data) -> tuple[str, Data]:
    """Return the name and the prepared form of a dataset that was asked for."""
    datasets = named_datasets(trainer)
    if dataset is None or isinstance(dataset, str):
        for name in ("train",) if dataset is None else (f"eval_{dataset}", dataset):
            if name in datasets:
                return name, datasets[name]
        raise ValueError(f"The trainer has no dataset named {dataset!r}. It has {list(datasets)}.")
    if isinstance(dataset, dict):
        raise ValueError(f"`check_labels` takes one dataset at a time. Call it for each of {list(dataset)}.")
    for name, final in datasets.items():
        if dataset is final or dataset is _preparation(trainer, name, final).source:
            return name, final
    return "given", _prepared_anew(trainer, dataset, "given")


def report_of(trainer: "OfflineHooks", dataset: Data) -> LabelReport:
    if pipeline_of(trainer).task is Task.KTO:
        raise ValueError("KTO has no label report.")
    args, collator = trainer.args, _collator(trainer)
    if not collator.is_builtin:  # it may keep state, such as a random generator of its own
        tokenizer = getattr(trainer.processing_class, "tokenizer", None)
        shared = {id(item): item for item in (trainer, trainer.model, trainer.processing_class, tokenizer)}
        with suppress(TypeError, RuntimeError):
            collator.function = copy.deepcopy(collator.function, shared)
    with forked_rng(args.device):
        name, final = _resolve(trainer, dataset)
        prepared = _preparation(trainer, name, final)
        if prepared.screen is not None and prepared.screen.rules is None:  # the check was off
            prepared = _preparation(trainer, name, _prepared_anew(trainer, prepared.source, prepared.findings.name))
        findings = prepared.findings.copy(name)
        if name != "train" and trainer.train_dataset is not None:
            find_overlap(_preparation(trainer, "train", trainer.train_dataset).whole, prepared.whole, findings, args)
        scan = Scan(prepared, collator, _collated_rules(trainer, prepared), findings)
        report = scan.run(args, not args.disable_tqdm and trainer.is_world_process_zero())
    if prepared.source is None and pipeline_of(trainer).preparations:
        report.notes.append("This dataset was replaced after preparation: row numbers are those of the new one.")
    return report
