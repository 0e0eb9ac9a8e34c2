"""Let one stage of training go on from the adapter that an earlier stage saved."""

from .folders import is_adapter_folder, refuse_mixed_folder
from .loading import load_adapter_folder, takes_adapter_folders
from .saving import export_adapter, restore_adapter
from .stacking import continue_adapter


__all__ = [
    "continue_adapter",
    "export_adapter",
    "is_adapter_folder",
    "load_adapter_folder",
    "refuse_mixed_folder",
    "restore_adapter",
    "takes_adapter_folders",
]
