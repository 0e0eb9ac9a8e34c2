"""Load a training file as people and spreadsheets really save it."""

from .loader import is_data_file, load_data_file
from .source import DataFileError


__all__ = ["DataFileError", "is_data_file", "load_data_file"]
