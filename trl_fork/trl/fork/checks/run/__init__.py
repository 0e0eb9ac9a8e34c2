"""Say so when a run cannot learn: check the outcome, and look up the cause only for the message."""
