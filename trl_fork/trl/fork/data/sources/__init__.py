"""Train on several sources, each read in its own layout."""
