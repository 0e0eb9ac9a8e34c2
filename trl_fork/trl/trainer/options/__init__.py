"""The config fields that several trainers share, each defined once."""
