"""Nearest-neighbour search over arrays of vectors. It knows nothing of files, ids or labels.

Measuring a distance means reading a whole vector, so the exact search does that seldom. It scans
short codes of all rows for lower bounds (`leaders`), checks the survivors against longer codes, and
measures the few that remain (`refine`). `cascade` has the codes for Bray-Curtis and Manhattan, and
`dot_index` those for the other metrics. If nearly all rows tie with the k-th, as for a zero input
under Bray-Curtis, nothing is ruled out, and every row is measured.
"""
