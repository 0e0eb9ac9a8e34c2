"""Score a saved model on a file, and compare it with another."""
