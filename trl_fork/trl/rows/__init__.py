"""The one way from a dataset's row to a batch: `read` it, make an `Example` of it, and render that."""

from .example import Example
from .reading.reader import Reader, read
from .render import Renderer
from .task import Task


Encoder = Renderer  # its name in the second release

__all__ = ["Encoder", "Example", "Reader", "Renderer", "Task", "read"]
