"""From a file or a dataset to rows in trl's format."""
