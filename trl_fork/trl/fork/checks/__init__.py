"""Say what is wrong with the labels, or with a run."""
