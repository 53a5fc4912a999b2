"""Matplotlib figures of one prediction's evidence, for papers."""

import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from layerknn.core import checks
from layerknn.core.classes import Classes
from layerknn.core.errors import ArgumentError, require
from layerknn.core.tasks import task_of
from layerknn.data.previews import Clip, Picture, Shown
from layerknn.detector.assessment import Assessment
from layerknn.web.gallery import Gallery
from layerknn.web.report import exhibits

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The report's colours, and a hatch each for print without colour.
COLOURS = ("#0072b2", "#e69f00", "#7fd6bb", "#8f3f70")
HATCHES = ("", "///", "...", "xx")
OTHER = "#dde1e7"


def plot_neighbors(prediction: Assessment, k: int = 5) -> "Figure":
    """The input, and its `k` nearest training rows at each layer with label, id and distance.

    Args:
        prediction: One row of an assessment, such as `result[3]`. Samples are shown if it comes
            from a `Monitor` with previews.
    """
    classes, roles, gallery = _setting(prediction)
    table = prediction.table.top(min(checks.whole_number(k, "k"), prediction.table.k))
    given = gallery.read(gallery.inputs[0])
    width = 1.0 if isinstance(given, Picture) else 1.9
    figure = _figure(width * (table.k + 1) + 0.3, 1.25 * len(table.layers))
    cells = figure.subplots(len(table.layers), table.k + 1, squeeze=False)
    for cell in cells[1:, 0]:
        cell.remove()
    answer = prediction.prediction[0]
    caption = f"predicted: {classes.title(answer)}\nP(error) {prediction.error_probability[0]:.2f}"
    _draw(cells[0, 0], given, caption, "black")
    cells[0, 0].set_title("Input", fontsize=8)
    for at, layer in enumerate(table.layers):
        cells[at, 1].set_ylabel(layer, fontsize=8, parse_math=False)
        ids, labels, distances = table.ids[0, at], table.labels[0, at], table.distances[0, at]
        for rank, preview in enumerate(gallery.stored(ids)):
            label = labels[rank]
            caption = f"{classes.title(label)}\n#{str(ids[rank])[-18:]}  {distances[rank]:.3g}"
            colour = COLOURS[roles.index(label)] if label in roles else OTHER
            _draw(cells[at, rank + 1], gallery.read(preview), caption, colour)
    return figure


def plot_trace(prediction: Assessment) -> "Figure":
    """The neighbours' class shares by layer, with decision changes and Layer Uncertainty.

    Args:
        prediction: One row of an assessment, such as `result[3]`.
    """
    classes, roles, _ = _setting(prediction)
    table = prediction.table
    figure = _figure(max(6.0, 2.5 + 0.55 * len(table.layers)), 4.0)
    above, below = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    places, filled = np.arange(len(table.layers)), np.zeros(len(table.layers))
    style = {"edgecolor": "white", "linewidth": 0.5}
    for label, colour, hatch in zip(roles, COLOURS, HATCHES, strict=False):
        share = (table.labels[0] == label).mean(axis=1)
        above.bar(places, share, bottom=filled, color=colour, hatch=hatch, **style)
        filled = filled + share
    above.bar(places, 1 - filled, bottom=filled, color=OTHER, **style)
    changes = places[prediction.decision_change[0]]
    marks = above.plot(changes, np.full(len(changes), 1.05), "kv")
    names = [
        f"{classes.title(roles[0])} (predicted)",
        *(classes.title(x) for x in roles[1:]),
        "other",
    ]
    legend = figure.legend(
        [*above.containers, *marks], [*names, "decision change"], loc="outside right upper"
    )
    for text in legend.get_texts():
        text.set(parse_math=False, fontsize=8)
    above.set(ylabel=f"Share of {table.k} neighbours", ylim=(0, 1.1))
    below.plot(places, prediction.layer_uncertainty[0], "ko-", markersize=4, clip_on=False)
    below.set(ylabel="Uncertainty\n(nats)", ylim=(0, None))
    below.set_xticks(places, table.layers, rotation=30, ha="right", parse_math=False)
    for axes in (above, below):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _setting(one: Assessment) -> tuple[Classes, list[int], Gallery]:
    """The classes, those that get a colour, and the samples."""
    if not isinstance(one, Assessment) or len(one) != 1:
        raise ArgumentError(
            f"A figure shows one prediction, not {one!r:.60}. Pass one row of an assessment, such "
            "as result[0]."
        )
    task_of(one._background.classes).refuse("A figure of the neighbours")
    if one.problem[0]:
        raise ArgumentError(f"This input has no neighbours to show. {one.problem[0]}")
    found, counts = np.unique(one.table.labels, return_counts=True)
    ranked = [*one.prediction, *one.second_opinion, *found[np.argsort(-counts, kind="stable")]]
    roles = list(dict.fromkeys(ranked))[: len(COLOURS)]
    classes, gallery = exhibits(one)
    return classes, roles, gallery


def _figure(width: float, height: float) -> "Figure":
    return require("matplotlib.pyplot", "plot").figure(
        figsize=(width, height), layout="constrained"
    )


def _draw(axes: Any, sample: Shown | None, caption: str, colour: str) -> None:
    if isinstance(sample, Picture):
        axes.imshow(np.broadcast_to(sample.pixels, (*sample.pixels.shape[:2], 3)))
    elif isinstance(sample, Clip):
        peaks = np.array(sample.outline(100)[0])
        axes.fill_between(range(len(peaks)), -peaks, peaks, color="grey", linewidth=0)
    elif sample is not None:
        text = sample if isinstance(sample, str) else " ".join(f"{x:.3g}" for x in sample)
        lines = textwrap.fill(text, 30, max_lines=5, placeholder=" …")
        axes.text(0.04, 0.5, lines, fontsize=7, va="center", parse_math=False)
    axes.set(xticks=[], yticks=[])
    axes.set_xlabel(caption, fontsize=7, labelpad=2, parse_math=False)
    axes.spines[:].set(color=colour, linewidth=2)
