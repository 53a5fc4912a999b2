"""Nearest-neighbour search over arrays of vectors. It knows nothing of files, ids or labels."""
