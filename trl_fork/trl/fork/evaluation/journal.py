"""Share a job's batches out among the processes, and keep each result on disk, so that a killed job can go on."""

import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from ..data.example import digest


@dataclass
class Journal:
    folder: Path

    def _finished(self, name: str) -> dict[int, list[Any]]:
        results = {}
        for path in self.folder.glob(f"{name}-*"):
            for line in path.read_bytes().splitlines():
                with suppress(ValueError):  # the kill came in the middle of this line
                    number, result = json.loads(line)
                    results[number] = result
        return results

    def run(
        self, label: str, key: object, batches: list[list[int]], work: Callable[[int, list[int]], list[Any]]
    ) -> list[Any]:
        """
        Return each row's result, in the order of the rows, on every process.

        Args:
            key:
                All that the results depend on. Results that were kept under another key are not used.
            batches (`list[list[int]]`):
                The numbers of the rows in each batch.
            work (`Callable`):
                Takes a batch's number and its rows, and returns for each row a result that JSON can hold.
        """
        state, name = PartialState(), digest([label, key, batches]).hex()
        finished = self._finished(name)
        mine = range(state.process_index, len(batches), state.num_processes)
        left = [number for number in mine if number not in finished]
        hide = not state.is_main_process
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", buffering=1, prefix=f"{name}-", dir=self.folder, delete=False) as file:
            for number in tqdm(
                left, label, len(mine), False, initial=len(mine) - len(left), unit=" batches", disable=hide
            ):
                finished[number] = work(number, batches[number])
                file.write(json.dumps([number, finished[number]]) + "\n")
        own = [pair for number in mine for pair in zip(batches[number], finished[number], strict=True)]
        by_row = dict(gather_object(own))
        return [by_row[row] for row in sorted(by_row)]

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
