"""Finds what is wrong with the training data."""

from layerknn.curate.audit import audit_labels
from layerknn.curate.duplicates import find_duplicates

__all__ = ["audit_labels", "find_duplicates"]
