"""Benchmarks. Run them as modules from the repository's root, on an otherwise idle machine."""
