"""The exact search of the default layers beside faiss's `IndexFlat`.

Both sides search for each batch twice, and the shorter time counts. Neither side's indexing is
timed. Our Bray-Curtis is compared with faiss's cosine, which is its fastest way to equally useful
neighbours. A sample of our results is checked against a float64 ranking of faiss's best rows.

faiss brings an OpenBLAS that may not recognise the processor, and is then slower than it could be.
`OPENBLAS_CORETYPE` tells it, as `Haswell` for AVX2 or `SkylakeX` for AVX-512.
"""

from collections import defaultdict
from functools import partial

import numpy as np

import layerknn as lk
from benchmarks.shared import markdown
from benchmarks.speed.data import MODELS, K, Setup, evenly, unindexed, workload
from benchmarks.speed.peers import Flat, timed
from layerknn.search import rehearsal

NAMES = {"braycurtis": "Bray-Curtis (the default)", "cosine": "Cosine", "euclidean": "Euclidean"}
# A user of faiss would take cosine in place of Bray-Curtis, which it is far slower at.
PEERS = {"braycurtis": "cosine", "cosine": "cosine", "euclidean": "euclidean"}
SINGLES, CHECKED = 9, 6


def _measure(repository: lk.Repository, queries: dict[str, np.ndarray], setup: Setup) -> dict:
    """Each side's seconds for the `batch` and for `one` query."""
    few = evenly(queries, SINGLES)
    singles = [{x: few[x][[row]] for x in few} for row in range(len(few[repository.layers[0]]))]
    seconds: dict[str, float] = defaultdict(float)
    rehearsal.rehearse(repository.metric, approximately=False)
    repository._prepare()
    search = partial(repository.search, k=K, threads=setup.threads)
    seconds["batch"], table = timed(partial(search, queries), setup.repeats)
    seconds["one"] = float(np.median([timed(partial(search, one))[0] for one in singles]))
    for number, layer in enumerate(repository.layers):
        peer, step = Flat(repository, layer), -(-len(table) // CHECKED)
        peer.check(queries[layer][::step], table.ids[::step, number])
        if PEERS[repository.metric] == repository.metric:
            each = [timed(partial(peer.search, one[layer], K))[0] for one in singles]
            seconds["faiss one"] += float(np.median(each))
            batch = partial(peer.search, queries[layer], K)
            seconds["faiss batch"] += timed(batch, setup.repeats)[0]
    return seconds


def report(setup: Setup) -> str:
    batches, singles = [], []
    for spec in setup.models:
        (repository, queries), found = workload(spec, setup), {}
        for metric in NAMES:
            with unindexed(repository, metric) as fresh:
                found[metric] = _measure(fresh, queries, setup)
        model = MODELS.get(spec, spec)
        for metric, ours in found.items():
            for rows, kind in ((batches, "batch"), (singles, "one")):
                own, theirs = ours[kind], found[PEERS[metric]][f"faiss {kind}"]
                times = [f"{1e3 * seconds:,.{int(kind == 'one')}f} ms" for seconds in (own, theirs)]
                peer = f"{times[1]} ({NAMES[PEERS[metric]]})"
                rows.append([model, NAMES[metric], times[0], peer, f"{theirs / own:.1f}×"])
    header = ["Model", "Our metric", "Ours", "faiss", "Ratio"]
    return "\n\n".join(
        [
            f"{setup.queries:,} queries:",
            markdown.table(header, batches),
            "One query:",
            markdown.table(header, singles),
        ]
    )
