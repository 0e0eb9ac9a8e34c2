"""Go through eval datasets, each row exactly once, and show what the policy answers."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from transformers.utils import is_rich_available

from trl.trainer.utils import log_table_to_comet_experiment

from ..common.escaping import escape
from ..data.dataset import Data, rows_of
from ..evaluation.loop import Loop
from .batches import Batch
from .rollout import roll_out


if TYPE_CHECKING:
    from trl.experimental.ppo.ppo_trainer import PPOTrainer


# Takes a batch and the rows' indices and dataset, and returns named tensors with one value for each row
Measure = Callable[[Batch, list[int], Any], dict[str, torch.Tensor]]


def complete(trainer: "PPOTrainer", dataset: Data, measure: Measure, first_batch_only: bool = False) -> pd.DataFrame:
    """Return the greedy response to each row and what `measure` says of it, in order, on every process."""
    args, tokenizer, loop = trainer.args, trainer.prompt_collator.tokenizer, Loop.of(trainer, is_silent=True)
    size = args.per_device_eval_batch_size
    count = min(len(dataset), size * loop.replicas) if first_batch_only else len(dataset)

    def records(indices: list[int]) -> list[dict[str, Any]]:
        inputs = trainer.prompt_collator([dataset[index] for index in indices])
        batch = roll_out(trainer, inputs, indices, dataset, greedy=True)
        prompts, responses = batch.unpadded()
        columns = {"query": tokenizer.batch_decode(prompts, skip_special_tokens=True)}
        columns["model response"] = tokenizer.batch_decode(responses)
        columns |= {key: value.tolist() for key, value in measure(batch, indices, dataset).items()}
        return list(map(dict, rows_of(columns)))

    batches = [list(range(start, min(start + size, count))) for start in range(0, count, size)]
    with torch.no_grad():  # rewards are gathered, so every process takes part in every batch
        return pd.DataFrame(replace(loop, in_step=True).run("Generating", batches, records))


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
