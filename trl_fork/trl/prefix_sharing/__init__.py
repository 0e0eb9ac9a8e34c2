"""Score a padded batch in one padding-free pass that computes each shared prefix once (arXiv 2410.20305)."""

from .layout import share_within_pairs
from .packing import PrefixSharing
from .support import enable_prefix_sharing, set_prefix_sharing


__all__ = ["PrefixSharing", "enable_prefix_sharing", "set_prefix_sharing", "share_within_pairs"]
