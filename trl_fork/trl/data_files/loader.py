"""Check a whole data file, then hand its rows to `datasets`."""

import logging
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset

from .columns import Columns, clean_row
from .records import read_json, read_parquet
from .schema import Shape, features_for, stored, widen
from .source import Source, format_of
from .tables import read_table


logger = logging.getLogger(__name__)

_READERS = {"jsonl": read_json, "ndjson": read_json, "json": read_json, "parquet": read_parquet}
_READERS |= {"csv": read_table, "tsv": read_table}


def is_data_file(name: str) -> bool:
    """Whether `name` means one local file, rather than a folder or a dataset on the Hub."""
    path = Path(name).expanduser()
    could_be_hub_id = len(path.parts) == 2 and not path.parent.is_dir()
    return path.is_file() or (format_of(path) in _READERS and not path.exists() and not could_be_hub_id)


def _rows(source: Source, columns: Columns) -> Iterator[tuple[int, dict[str, Any], tuple[str, ...]]]:
    layout = None
    for line, row in _READERS[format_of(source.path)](source, columns):
        own = columns.layout(row)
        layout = layout or own
        if layout is None:
            raise source.error(line, columns.mismatch(row))
        try:
            if own is not None and columns.layouts.index(own) < columns.layouts.index(layout):
                raise ValueError(
                    f"this row has {', '.join(own)}, but the first has {', '.join(layout)}. Use one layout."
                )
            if layout != ("input_ids",) and "prompt" in row and "prompt" not in layout:
                # SFTTrainer takes any dataset with a `prompt` column for prompt-completion data
                source.note(f"it has no `completion`, so `{layout[0]}` is trained on, and `prompt` is left out.")
                del row["prompt"]
            row = clean_row(source, row, layout)
        except ValueError as error:
            raise source.error(line, str(error)) from error
        yield line, row, layout


def _survey(source: Source, columns: Columns) -> dict[str, Shape]:
    """Read and check every row, and return the shape of each column."""
    shapes: dict[str, Shape] = {}
    for line, row, layout in _rows(source, columns):
        for name in layout:
            if name in shapes and (shapes[name] is str) != isinstance(row[name], str):
                raise source.error(line, f"`{name}` is text in some rows and messages in others. Use one form.")
            if not shapes and isinstance(row[name], str) and row[name].startswith(('[{"role"', "[{'role'")):
                source.note(f"`{name}` looks like messages, but is read as plain text. Use JSONL for conversations.")
        for name, value in row.items():
            shapes[name] = widen(shapes.get(name), value)
    if not shapes:
        raise source.error(None, "the file is empty: it has no rows of data.")
    if "chat_template_kwargs" in shapes:  # the trainers unpack it, so a row without it needs `{}`
        shapes["chat_template_kwargs"] = widen(None, {})
    # The trainers read every column of these names, whichever layout they train on
    for name in shapes.keys() & {"text", "messages", "chosen", "rejected"} - set(layout):
        if layout in (("prompt", "completion"), ("messages",), ("conversations",)):
            source.note(f"{' and '.join(layout)} is trained on, so the column `{name}` is left out.")
            del shapes[name]
    return shapes


def _generate(source: Source, columns: Columns, shapes: dict[str, Shape], digest: str) -> Iterator[dict[str, Any]]:
    # `digest` is here for the cache of `datasets`, which is keyed on these arguments
    for _, row, _ in _rows(source, columns):
        row["chat_template_kwargs"] = row.get("chat_template_kwargs") or {}
        yield stored(shapes, row)


def load_data_file(
    path: str | os.PathLike[str],
    task: str = "sft",
    streaming: bool = False,
    encoding: str | None = None,
    text_field: str = "text",
) -> Dataset | IterableDataset:
    """
    Load a JSONL, JSON, CSV, TSV or Parquet file for training. Text comes back exactly as it was typed.

    The whole file is checked first, also when streaming. Whatever had to be guessed or skipped is logged as a warning.

    Args:
        path (`str` or `os.PathLike`):
            The file. A text format may be compressed with gzip. Relative image and video paths start at its folder.
        task (`str`, *optional*, defaults to `"sft"`):
            `"sft"` or `"dpo"`, which decides the columns that the file must have.
        streaming (`bool`, *optional*, defaults to `False`):
            Whether to return an [`~datasets.IterableDataset`], which keeps no copy of the file in the cache.
        encoding (`str`, *optional*):
            The file's encoding. If `None`, it is detected.
        text_field (`str`, *optional*, defaults to `"text"`):
            The column of a language modeling dataset.

    Raises:
        [`DataFileError`]: With the file, the line, and what was expected there.
    """
    source, columns = Source(Path(path).expanduser(), encoding), Columns.of(task, text_field)
    if not source.path.is_file():
        raise source.error(None, f"there is no such file (the working folder is {Path.cwd()}).")
    if format_of(source.path) not in _READERS:
        raise source.error(
            None, "expected a .jsonl, .json, .csv, .tsv or .parquet file. Save a workbook as CSV UTF-8."
        )
    try:
        shapes = _survey(source, columns)
    except (OSError, EOFError, zlib.error) as error:
        raise source.error(None, f"the file cannot be read ({error}).") from error
    finally:
        if os.environ.get("RANK", "0") == "0":
            for note in source.notes:
                logger.warning(note)

    source = Source(source.path.absolute(), source.encoding)
    kwargs = {"source": source, "columns": columns, "shapes": shapes, "digest": source.digest()}
    dataset_class = IterableDataset if streaming else Dataset
    return dataset_class.from_generator(_generate, features=features_for(shapes), gen_kwargs=kwargs)
