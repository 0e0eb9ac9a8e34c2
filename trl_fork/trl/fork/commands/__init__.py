"""The `trl` commands and their options."""
