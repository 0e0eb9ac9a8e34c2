"""Add the label check to a trainer."""

import copy
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from accelerate.utils import broadcast_object_list

from ..checks.labels.findings import Findings, refusal
from ..checks.labels.overlap import overlap
from ..checks.labels.report import LabelCheckError, LabelReport
from ..checks.labels.scan import Scan
from ..checks.labels.subject import Subject
from ..checks.labels.watching import Watch
from ..common.isolation import forked_rng, stop_token_ids
from ..data.layouts.storage import Data
from ..data.task import Task
from ..tokens.prepared import Mode, Prepared
from ..tokens.render import Renderer
from .rows import named_datasets, pipeline_of, prepare_media, renderer_of


if TYPE_CHECKING:
    from .offline import OfflineHooks


_SECONDS = 1.5  # for the default check of all datasets
_MEDIA_ATTRIBUTES = [f"{kind}_token_{name}" for kind in ("image", "video", "audio") for name in ("id", "index")]


@dataclass
class LabelState:
    """`findings` are those of the last `train()`. `watch` waits for the user's collator to be called."""

    findings: Findings = field(default_factory=Findings)
    watch: Watch | None = None


def _preparation(trainer: "OfflineHooks", name: str, final: Data) -> Prepared:
    """Return how a dataset was prepared. One that was put in place afterwards is taken as it is."""
    is_own = not {"input_ids", "chosen_ids"} & set(getattr(final, "column_names", None) or ())
    prepared = pipeline_of(trainer).preparation_of(final)
    prepared = prepared or Prepared(
        name, renderer_of(trainer, trainer.processing_class, trainer.args), None, final, final
    )
    return replace(prepared, is_own=is_own) if prepared.mode is Mode.UNTOUCHED else prepared


def _subject(trainer: "OfflineHooks", renderer: Renderer) -> Subject:
    config, task, tokenizer = trainer.model.config, pipeline_of(trainer).task, renderer.tokenizer
    trainer._set_signature_columns_if_needed()
    media_ids = {
        getattr(owner, name, None) for owner in (config, trainer.processing_class) for name in _MEDIA_ATTRIBUTES
    }
    return Subject(
        task=task,
        args=trainer.args,
        renderer=renderer,
        collator=trainer.data_collator,
        is_builtin=type(trainer.data_collator).__module__.startswith(("trl.trainer.", "trl.fork.")),
        columns=trainer._signature_columns if trainer.args.remove_unused_columns else None,
        vocab_size=config.get_text_config().vocab_size,
        stop_ids=[tokenizer.eos_token_id] if task is Task.REWARD else stop_token_ids(trainer.model, tokenizer),
        media_ids=[token for token in media_ids if isinstance(token, int)],
        masks_prompt=not renderer.trains_prompt or renderer.assistant_only,
        formatting_func=getattr(trainer, "_formatting_func", None),
    )


def _resolve(trainer: "OfflineHooks", dataset: Data) -> tuple[str, Data]:
    """Return the name and the prepared form of a dataset that was asked for."""
    datasets, args = named_datasets(trainer), trainer.args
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
    if trainer._is_vision_dataset:
        return "given", prepare_media(trainer, dataset, trainer.processing_class, args, "given")
    options = (args.packing, trainer._formatting_func) if pipeline_of(trainer).task is Task.SFT else ()
    return "given", trainer._prepare_dataset(dataset, trainer.processing_class, args, *options, "given")


def enforce(trainer: "OfflineHooks") -> LabelState:
    """Check and print on the main process, and stop every process if there are errors."""
    message, cause, reports = [""], None, []
    if trainer.is_world_process_zero():
        try:
            reports = trainer.show_labels()
            message = [refusal(reports)]
        except Exception as error:  # the other processes are waiting to hear
            message, cause = [f"The label check could not finish: {error}"], error
    if broadcast_object_list(message)[0]:
        raise LabelCheckError(message[0]) from cause
    return LabelState(Findings([finding for report in reports for finding in report.findings]))


def watch_sample(trainer: "OfflineHooks") -> LabelState:
    datasets, state = named_datasets(trainer), LabelState()
    for name, final in datasets.items():
        prepared = _preparation(trainer, name, final)
        share = 1 if len(datasets) == 1 else 0.7 if name == "train" else 0.3 / (len(datasets) - 1)
        watch = Watch(_subject(trainer, prepared.renderer), name, prepared, _SECONDS * share, state.findings)
        watch.start()
        if name == "train" and not watch.subject.is_builtin:
            state.watch = watch
    return state


def report_of(trainer: "OfflineHooks", dataset: Data) -> LabelReport:
    if pipeline_of(trainer).task is Task.KTO:
        raise ValueError("KTO has no label report.")
    with forked_rng(trainer.args.device):
        name, final = _resolve(trainer, dataset)
        prepared = _preparation(trainer, name, final)
        subject = _subject(trainer, prepared.renderer)
        if not subject.is_builtin:  # it may keep state, such as a random generator of its own
            shared = {id(item): item for item in (trainer, trainer.model, trainer.processing_class, subject.tokenizer)}
            with suppress(TypeError, RuntimeError):
                subject.collator = copy.deepcopy(subject.collator, shared)
        report = Scan(subject, name, prepared).run(not trainer.args.disable_tqdm and trainer.is_world_process_zero())
    if name != "train" and trainer.train_dataset is not None:
        train = _preparation(trainer, "train", trainer.train_dataset).whole
        report.findings += filter(None, [overlap(train, prepared.whole, name, trainer.args)])
    if prepared.source is None and trainer._trl_rows and trainer._trl_rows.preparations:
        report.notes.append("This dataset was replaced after preparation: row numbers are those of the new one.")
    return report
