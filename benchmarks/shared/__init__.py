"""The data sets, models and helpers that several benchmarks use."""
