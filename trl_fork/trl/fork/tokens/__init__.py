"""From a row to its tokens and labels, and on to a batch."""
