"""Read a file that is one row: a .txt or .md document, or an image in the folder of its class."""

from collections.abc import Iterator

from .columns import Columns
from .source import MAX_ROW, DataFile, Record


DOCUMENTS = ("txt", "md")
_CHUNK = 2**20


def read_document(source: DataFile, columns: Columns) -> Iterator[Record]:
    text = ""
    for chunk in source.read_text(_CHUNK):
        text += chunk
        if len(text) > MAX_ROW:
            raise source.error(None, f"this document is over the limit of {MAX_ROW:,} characters. Split the file.")
    if text.lstrip().startswith(('{"', '[{"')):
        source.note("it looks like JSON, but is trained as one document. If it holds rows, name it .jsonl.")
    field = columns.reader.text_field
    if text.strip():
        yield Record(1, {columns.reader.mapped.get(field, field): text}, len(text))


def read_image(source: DataFile, columns: Columns) -> Iterator[Record]:
    path = source.path.absolute()
    yield Record(1, {"image": str(path), "label": path.parent.name}, 1)
