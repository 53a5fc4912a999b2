"""The findings as one HTML page, which shows the samples of the gravest of each kind."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from layerknn.audit import findings
from layerknn.audit.dataset import Reader
from layerknn.audit.findings import NO_GROUP, Findings
from layerknn.data.batches import batch_of
from layerknn.data.previews import Previewer
from layerknn.data.records import Samples
from layerknn.web import pages
from layerknn.web.gallery import Gallery

SHOWN, MEMBERS = 50, 6


def render(
    reader: Reader,
    data: Samples,
    others: Samples | None,
    frame: pd.DataFrame,
    found: Findings,
    has: pd.DataFrame,
    counts: dict[str, Any],
) -> str:
    """`frame` is the table of the findings, `has` their `problems`, and `counts` their summary."""
    wrong = frame[has[findings.WRONG][frame.index]]
    if len(wrong):
        wrong = wrong.sort_values("suspicion", ascending=False, kind="stable")
    conflicts = _groups(found, has[findings.CONFLICT].to_numpy())
    duplicates = _groups(found, (found.groups != NO_GROUP) & ~has[findings.CONFLICT].to_numpy())
    leaks = {x: found.leaks[x][: MEMBERS - 1] for x in list(found.leaks)[:SHOWN]}
    members = (x for group, _ in conflicts + duplicates for x in group)
    shown = _cards(reader, data, [*wrong.index[:SHOWN], *members, *leaks])
    for position, card in shown.items():
        card |= dict(zip(map(str, frame), frame.loc[position], strict=True))
    theirs = _cards(reader, others, [x for y in leaks.values() for x in y]) if others else {}
    return pages.render(
        "clean.html",
        name=data.path.name,
        against=others and others.path.name,
        counts=counts,
        wrong=[shown[position] for position in wrong.index[:SHOWN]],
        conflicts=[([shown[x] for x in group], size) for group, size in conflicts],
        duplicates=[([shown[x] for x in group], size) for group, size in duplicates],
        leaks=[(shown[x], [theirs[other] for other in y]) for x, y in leaks.items()],
    )


def _groups(found: Findings, chosen: np.ndarray) -> list[tuple[list[int], int]]:
    """The first members of the largest groups, one of each label first, and the groups' sizes."""
    groups = []
    for number in np.unique(found.groups[chosen])[:SHOWN]:
        members = np.flatnonzero(found.groups == number)
        if found.audit is not None:
            repeats = found.audit["label"][members].duplicated()
            members = members[np.argsort(repeats.to_numpy(), kind="stable")]
        groups.append((members[:MEMBERS].tolist(), len(members)))
    return groups


def _cards(reader: Reader, samples: Samples, positions: Iterable[int]) -> dict[int, dict[str, Any]]:
    wanted = set(positions)
    chosen = {i: sample for i, sample in enumerate(samples.read()) if i in wanted}
    previews = [Previewer(None)(batch_of(reader.batch(samples, [x])))[0] for x in chosen.values()]
    gallery = Gallery(None, previews, samples.features)
    return {
        position: {
            "id": position if sample.id is None else sample.id,
            "sample": gallery.for_page(preview),
        }
        for (position, sample), preview in zip(chosen.items(), previews, strict=True)
    }
