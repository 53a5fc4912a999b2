"""Benchmarks of multi-label models and of entities."""
