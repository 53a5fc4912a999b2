"""Checks a data set before there is a model: wrong labels, duplicates, and leaks into a test."""
