"""Benchmarks of the journal, and of reviewing and learning day after day."""
