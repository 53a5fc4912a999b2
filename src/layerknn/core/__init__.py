"""Errors, checks, atomic files, the classes, and the types that flow through."""
