"""Benchmarks of the fork against unpatched releases. See docs/benchmarks.md."""
