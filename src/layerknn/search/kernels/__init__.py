"""Nearest-neighbour search over arrays of vectors. It knows nothing of files, ids or labels.

Measuring a distance means reading a whole vector, so the exact search does that seldom. It scans
short codes of all rows for lower bounds, checks the survivors against longer codes (`candidates`),
and measures the few that remain (`nearest`). The index of Bray-Curtis and Manhattan is a `cascade`
of `codes`, and that of the other metrics takes the `product` of `points`. If nearly all rows tie
with the k-th, as for a zero input under Bray-Curtis, nothing is ruled out, and all are measured.

Only `metrics`, `slabs` and `direct` can be imported without loading numba.
"""
