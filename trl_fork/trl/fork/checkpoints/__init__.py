"""Save, stop and resume a run."""
