"""Score a padded batch in one padding-free pass that computes each shared prefix once (arXiv 2410.20305)."""
