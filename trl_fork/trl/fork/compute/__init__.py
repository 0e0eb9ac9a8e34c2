"""Compute each shared token once, in passes that fit in memory."""
