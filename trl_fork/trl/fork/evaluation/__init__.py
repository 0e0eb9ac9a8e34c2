"""Generate, score and compare: in `evaluate()`, `trl evaluate` and `trl generate`."""
