"""Let one stage of training go on from the adapter that an earlier stage saved."""
