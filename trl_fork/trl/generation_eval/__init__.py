"""Generate from the prompts of an eval dataset, and score the text."""
