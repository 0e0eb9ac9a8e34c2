"""Run a model's rows in passes that fit in memory, with the results of one large pass."""
