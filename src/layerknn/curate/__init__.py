"""Finds what is wrong with the training data."""

from layerknn.curate.audit import audit_labels

__all__ = ["audit_labels"]
