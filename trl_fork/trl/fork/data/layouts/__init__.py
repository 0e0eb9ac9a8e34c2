"""Read a dataset of any known layout as one in trl's own format."""
