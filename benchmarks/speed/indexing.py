"""How fast the default layers are indexed for the exact search, in millions of values a second."""

from benchmarks.shared import markdown
from benchmarks.speed.data import MODELS, Setup, unindexed, values, workload
from benchmarks.speed.peers import timed
from layerknn.search import rehearsal

METRICS = ("braycurtis", "cosine")


def report(setup: Setup) -> str:
    rows = []
    for spec in setup.models:
        repository, rates = workload(spec, setup)[0], []
        for metric in METRICS:
            rehearsal.rehearse(metric, approximately=False)
            with unindexed(repository, metric) as fresh:
                seconds = timed(fresh._prepare)[0]
            rates.append(f"{len(repository) * values(repository) / seconds / 1e6:.0f}")
        rows.append(
            [MODELS.get(spec, spec), f"{len(repository):,} × {values(repository):,}", *rates]
        )
    return markdown.table(["Model", "Rows × values", *METRICS], rows)
