"""Load a training file as people and spreadsheets really save it."""
