"""What each source of evidence adds to those before it, and what it costs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from layerknn.core import neighbours
from layerknn.core.observation import Observation
from layerknn.detector.evidence.sources import Source, available
from layerknn.detector.evidence.views import Views
from layerknn.detector.logit import MOST_VALIDATED
from layerknn.detector.model import EvidenceModel
from layerknn.evaluate.metrics import METRICS, Ranking


def contributions(
    seen: Observation, layers: Sequence[str], max_risk: float, seconds: Mapping[str, float]
) -> list[dict[str, Any]]:
    """A record for the model alone, and one for each source that joins it in turn.

    Each is of a detector that is cross-validated on the inputs of known classes. A record has the
    `source`, `auroc`, `auroc_gain` over the record before, `coverage_at_risk`, and the
    `seconds_per_input` that the source took, where `seconds` has its total. `layers` are the
    model's own; the others are an encoder's.
    """
    known = seen.known
    sample = known[np.sort(np.random.default_rng(0).permutation(len(known))[:MOST_VALIDATED])]
    if min(sample.wrong.sum(), (~sample.wrong).sum()) < 2:
        return []
    records: list[dict[str, Any]] = []
    for names, part, kinds in _stages(sample, layers):
        doubt = EvidenceModel.fit_classes(part, kinds)[1]
        found = dict(zip(METRICS, Ranking(doubt, sample.wrong).metrics(max_risk), strict=True))
        timed = [seconds[name] for name in names if name in seconds]
        record = {
            "source": names[0],
            "auroc": float(found["auroc"]),
            "auroc_gain": float(found["auroc"] - records[-1]["auroc"]) if records else None,
            "coverage_at_risk": float(found["coverage_at_risk"]),
            "seconds_per_input": sum(timed) / len(seen) if timed else None,
        }
        records.append(record)
    return records


def _stages(
    seen: Observation, layers: Sequence[str]
) -> Iterator[tuple[list[str], Observation, list[type[Source]]]]:
    """What joins, the inputs with the layers so far, and the sources so far."""
    yield ["model"], seen, []
    kinds = [kind for kind in available(seen) if kind is not Views]
    own = replace(seen, table=neighbours.of_layers(seen.table, layers)) if layers else seen
    for count, kind in enumerate(kinds, 1):
        # Where the encoder's are the only layers, there are no neighbours without it.
        yield [kind.name] if layers or count > 1 else ["encoder", kind.name], own, kinds[:count]
    if 0 < len(layers) < len(seen.table.layers):
        yield ["encoder"], seen, kinds
    if Views in available(seen):
        yield [Views.name], seen, available(seen)
