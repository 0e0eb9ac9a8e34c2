"""Go through eval datasets, each row exactly once, and show what the policy answers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from accelerate.utils import gather_object
from transformers.utils import is_rich_available

from trl.trainer.utils import log_table_to_comet_experiment

from ..common.escaping import escape
from ..common.isolation import forked_rng
from ..data.layouts.storage import Data
from .batches import Batch
from .rollout import roll_out


if TYPE_CHECKING:
    from trl.experimental.ppo.ppo_trainer import PPOTrainer


# Takes a batch and the rows' indices and dataset, and returns named tensors with one value for each row
Measure = Callable[[Batch, list[int], Any], dict[str, torch.Tensor]]


def complete(trainer: "PPOTrainer", dataset: Data, measure: Measure, first_batch_only: bool = False) -> pd.DataFrame:
    """Return the greedy response to each row and what `measure` says of it, in order, on every process."""
    args, accelerator, tokenizer = trainer.args, trainer.accelerator, trainer.prompt_collator.tokenizer
    size, world = args.per_device_eval_batch_size, accelerator.num_processes
    count = min(len(dataset), size * world) if first_batch_only else len(dataset)
    records = []
    with forked_rng(args.device, args.seed), torch.no_grad():
        for start in range(0, count, size * world):
            rows = list(range(start, min(start + size * world, count)))[accelerator.process_index :: world]
            # A process with no row left repeats one, because sharded models need all processes in every pass
            indices = rows or [start]
            batch = roll_out(
                trainer, trainer.prompt_collator([dataset[index] for index in indices]), indices, dataset, greedy=True
            )
            measured = {key: value.tolist() for key, value in measure(batch, indices, dataset).items()}
            for position, (row, prompt, response) in enumerate(zip(rows, *batch.unpadded(), strict=False)):
                texts = {
                    "query": tokenizer.decode(prompt, skip_special_tokens=True),
                    "model response": tokenizer.decode(response),
                }
                records.append((row, texts | {key: values[position] for key, values in measured.items()}))
    return pd.DataFrame([record for _, record in sorted(gather_object(records), key=lambda item: item[0])])


def as_text(value: Any) -> str:
    """Escape what a terminal or rich would act on."""
    from rich import markup

    return markup.escape("\n".join(map(escape, str(value).split("\n"))))


def show_completions(
    trainer: "PPOTrainer", measure: Measure, sampling: bool, print_table: Callable[[pd.DataFrame], None]
) -> None:
    datasets = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {None: trainer.eval_dataset}
    tables = {name: complete(trainer, dataset, measure, sampling) for name, dataset in datasets.items()}
    if not trainer.accelerator.is_main_process:
        return
    for name, table in tables.items():
        if name is not None:
            table.insert(0, "dataset", name)
        if is_rich_available():
            print_table(table.head(5).map(as_text))
    table = pd.concat(tables.values(), ignore_index=True)
    if "wandb" in trainer.args.report_to:
        import wandb

        if wandb.run is not None:
            wandb.log({"completions": wandb.Table(dataframe=table)})
    if "comet_ml" in trainer.args.report_to:
        log_table_to_comet_experiment("completions.csv", table)
