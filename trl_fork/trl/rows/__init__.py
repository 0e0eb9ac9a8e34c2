"""The one way from a dataset's row to a batch: `read` it, make an `Example` of it, and encode that."""

from .encoding import Encoder
from .example import Example
from .reading import Reader, read


__all__ = ["Encoder", "Example", "Reader", "read"]
