"""Reads users' models, tables, archives and images."""
