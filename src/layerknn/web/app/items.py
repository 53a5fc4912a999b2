"""A queued input as the browser gets it.

It carries no verdict and no probability, and as many choices as any other, so that a reviewer
cannot tell a spot check from a doubtful input.
"""

from collections import Counter
from typing import Any

import pandas as pd

from layerknn.core.errors import ArgumentError
from layerknn.journal import sheets
from layerknn.journal.items import Item
from layerknn.web import cards, story
from layerknn.web.app import originals
from layerknn.web.app.workplace import View


def plain(view: View, item: Item) -> dict[str, Any]:
    """The input and the answers, as a group lists them."""
    return {
        "record": item.number,
        "check": sheets.check_code(view.queue.journal.identity(), item.number),
        "id": str(item.id),
        "class": item.prediction,
        "second": item.second_opinion,
        **originals.with_whole_text(view.gallery.if_readable(item.preview), item),
    }


def card(view: View, item: Item, audit: pd.DataFrame | None) -> dict[str, Any]:
    """Also the classes to choose from, with their most telling training rows."""
    offered = cards.short_list([item.prediction, item.second_opinion], item.suggestions)
    pool = cards.Pool(audit)
    choices = [{"class": label} for label in offered]
    if item.table is not None:
        choices = cards.choices(item.table, offered, pool, view.gallery)
    shown = originals.with_file(plain(view, item), item)
    return shown | {"time": item.time, "choices": choices, "pool": shown_rows(view, pool)}


def trace(view: View, item: Item, audit: pd.DataFrame | None) -> dict[str, Any]:
    """The layer-by-layer view."""
    if item.table is None:
        raise ArgumentError("An earlier model recorded this input, so it has no neighbours here.")
    pool = cards.Pool(audit)
    found = cards.trace(item.table, item.prediction, view.classes, pool)
    names = list(map(story.layer_label, item.table.layers))
    return found | {"names": names, "k": item.table.k, "pool": shown_rows(view, pool)}


def group(view: View, members: list[Item]) -> dict[str, Any]:
    """Inputs to answer together, and the classes that are likeliest for them."""
    votes: Counter[int] = Counter()
    for member in members:
        votes.update({x: cards.LEAST_CHOICES - at for at, x in enumerate(member.suggestions)})
    return {
        "items": [plain(view, member) for member in members],
        "labels": [label for label, _ in votes.most_common(cards.LEAST_CHOICES)],
    }


def shown_rows(view: View, pool: cards.Pool) -> list[dict[str, Any]]:
    """The pool's rows with their samples and labels, as the repository has them now."""
    rows = view.folder
    for key, entry, preview in zip(
        pool.ids, pool.entries, view.gallery.stored(pool.ids), strict=True
    ):
        try:
            entry["label"] = int(rows.labels[rows._positions([key])[0]])
        except ArgumentError:
            entry["removed"] = True
        entry |= view.gallery.if_readable(preview)
    return pool.entries
