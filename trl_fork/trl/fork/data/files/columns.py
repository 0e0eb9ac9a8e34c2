"""Which of a file's columns a task trains on, however their names are typed."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from ..layouts.known import TOKENS, USUAL_CHATS, UnknownLayout, best_layout, known_layouts, known_names
from ..layouts.reader import Reader
from ..layouts.transforms import Transform
from ..media.rows import MEDIA_COLUMNS


TOKEN_COLUMNS = (*TOKENS, "labels", "completion_mask", "assistant_masks")
_ALWAYS_READ = {"prompt", "completion", "chosen", "rejected", "text", "system", "history", "tools", "rejected_images"}
_ALWAYS_READ |= {"chat_template_kwargs", "margin", *USUAL_CHATS, *TOKEN_COLUMNS, *MEDIA_COLUMNS}


@dataclass
class Columns:
    reader: Reader
    transform: Transform = Transform()

    @cached_property
    def layouts(self) -> list[tuple[str, ...]]:
        return known_layouts(self.reader.layout_task, self.reader.text_field)

    @cached_property
    def _spellings(self) -> dict[str, str]:
        theirs = filter(None, (self.reader.columns or {}).values())
        known = (*_ALWAYS_READ, *known_names(self.reader.layout_task, self.reader.text_field), *theirs)
        return {name.lower(): name for name in known}

    def name(self, header: str) -> str:
        """A column that we know gets our spelling. Others only lose the spaces around them."""
        header = header.strip().strip("\ufeff\u200b")
        return self._spellings.get(header.lower()) or self._spellings.get(header.lower().replace(" ", "_"), header)

    def knows(self, header: str) -> bool:
        return self.name(header) in self._spellings.values()

    def roles(self, names: Iterable[str]) -> dict[str, str]:
        """What each column is read as, once `dataset_columns` is applied."""
        return self.reader.renames(list(names))

    def layout(self, headers: Iterable[str]) -> tuple[str, ...] | None:
        try:
            present = set(self.roles(map(self.name, headers)).values())
        except ValueError:
            return None
        return best_layout(self.layouts, present, self.reader.columns or ())

    def header(self, cells: list[str]) -> tuple[str, ...] | None:
        """The names for which a record would be taken as the header. A transform may read any."""
        return tuple(filter(str.strip, cells)) if self.transform else self.layout(cells)

    def final_name(self, header: str, layout: tuple[str, ...]) -> str:
        """As `name`, but beside trl's own columns, one that only another layout reads keeps its spelling."""
        name = self.name(header)
        is_read = name in _ALWAYS_READ or name in layout or self.reader.columns or not _ALWAYS_READ.issuperset(layout)
        return name if is_read else header.strip().strip("\ufeff\u200b")

    def mismatch(self, found: list[str]) -> str:
        try:
            self.roles(map(self.name, found))
        except ValueError as error:
            return str(error)
        return str(UnknownLayout(found[:30], self.reader.layout_task, self.reader.text_field))
