"""Share a job's batches out among the processes. With a journal, a job that is killed can go on."""

import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm
from transformers import Trainer

from trl import __version__

from ..common.isolation import forked_rng
from ..data.example import digest


@dataclass
class Journal:
    folder: Path

    def finished(self, name: str) -> dict[int, list[Any]]:
        results = {}
        for path in self.folder.glob(f"{name}-*"):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):  # the kill came in the middle of this line
                    number, result = json.loads(line)
                    results[number] = result
        return results

    def keep(self, name: str, number: int, result: list[Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{name}-{os.getpid()}").open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps([number, result]))

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass
class Loop:
    """
    Args:
        replica, replicas (`int`):
            The number of this process's copy of the model, and how many there are. Tensor-parallel ranks share one.
        in_step (`bool`):
            Whether all processes must run as many batches, as they must if the weights are sharded.
    """

    device: torch.device
    seed: int
    replica: int = 0
    replicas: int = 1
    in_step: bool = False
    is_silent: bool = False
    journal: Journal | None = None

    @classmethod
    def of(cls, trainer: Trainer, is_silent: bool = False) -> Self:
        accelerator, args = trainer.accelerator, trainer.args
        size = 1 if accelerator.parallelism_config is None else accelerator.parallelism_config.tp_size
        replica, replicas = accelerator.process_index // size, accelerator.num_processes // size
        in_step = replicas > 1 and (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
        is_silent = is_silent or args.disable_tqdm or not accelerator.is_main_process
        return cls(args.device, args.seed, replica, replicas, in_step, is_silent)

    def _seeded(self, work: Callable[[list[int]], list[Any]], batch: list[int], part: object) -> list[Any]:
        """A seed for each batch makes the samples the same on any number of processes, and after a kill."""
        with forked_rng(self.device, int.from_bytes(digest([self.seed, part, batch])[:4])):
            return work(batch)

    def run(
        self,
        label: str,
        batches: list[list[int]],
        work: Callable[[list[int]], list[Any]],
        key: object = None,
        part: object = None,
    ) -> list[Any]:
        """
        Return each row's result, in the order of the rows, on every process.

        Args:
            batches (`list[list[int]]`), work (`Callable`):
                The numbers of the rows in each batch, and what takes one and returns a result for each row.
            key:
                All that the results depend on. Those that the journal has under another key are not used.
            part:
                What tells these rows from the job's others, if it runs in parts.
        """
        name = digest([__version__, label, key, part, batches, self.seed]).hex()
        finished = self.journal.finished(name) if self.journal else {}
        mine = range(self.replica, len(batches), self.replicas)
        left = [number for number in mine if number not in finished]
        for number in tqdm(left, label, leave=False, unit=" batches", disable=self.is_silent):
            finished[number] = self._seeded(work, batches[number], part)
            if self.journal:
                self.journal.keep(name, number, finished[number])
        if self.in_step and len(mine) * self.replicas < len(batches):
            self._seeded(work, batches[-1][:1], part)
        own = [pair for number in mine for pair in zip(batches[number], finished[number], strict=True)]
        by_row = dict(gather_object(own))
        return [by_row[row] for row in sorted(by_row)]
