"""Finds wrong labels, duplicates and leaks, in a run's rows or in a data set without a model."""
