"""The status page for a manager, in a file of its own or in the app."""

from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerknn.core.classes import Classes
from layerknn.detector.detector import Detector
from layerknn.run import FilePath, Run, RunState, checked_run
from layerknn.status.result import BROKEN, KEPT, Status
from layerknn.web import document, pages
from layerknn.web.gallery import Gallery

DAYS = 60
DAY_NAMES = 4
CLASSES = 1_000
GROUPS = 20
LEAST_AXIS = 0.04


def write_status(run: Run, path: FilePath, status: Status | None = None) -> Path:
    """Writes a run's status as one HTML file that needs nothing else, and returns its path.

    Args:
        status: One that the run gave, such as for a batch. By default, that of its journal now.
    """
    target, state = document.destination(path), checked_run(run)._current()
    repository = state.repository
    gallery = Gallery(repository, (), repository._feature_names)
    found = content(status or state.status(), state, gallery)
    html, name = found.pop("html"), repository.path.resolve().name
    data = pages.as_json(pages.vocabulary(state.classes) | found)
    pages.save(target, pages.render("status.html", html=html, json=data, run=name))
    return target


def content(status: Status, state: RunState, gallery: Gallery) -> dict[str, Any]:
    """The page's `html`, and what its script needs."""
    detector, classes = state.detector, state.classes
    limit = next((x.limit for x in status.budgets if x.kind == "max_risk"), None)
    curve = _curve(detector) if detector else []
    recorded = status.source == "journal"
    html = pages.render(
        "status_body.html",
        status=status,
        headline=headline(status, _stoppage(state)),
        now=datetime.now().astimezone(),
        limit=limit,
        curve=curve,
        days=_days(status.to_frame("day")) if recorded and status.inputs else [],
        classes=_classes(status.to_frame("class"), classes) if status.inputs else [],
    )
    return {
        "html": html,
        "limit": limit,
        "curve": curve,
        "groups": groups(status, classes, gallery),
    }


def _stoppage(state: RunState) -> str:
    """Why a detector with a budget accepts nothing at the moment, if that is so."""
    if state.detector is None or (budget := state.detector._policy.budget) is None:
        return ""
    if state.void:
        return "Nothing is accepted, because the training rows have changed"
    if budget.threshold is None:
        return "Nothing is accepted until more labels prove the error budget"
    return ""


def headline(status: Status, stoppage: str = "") -> str:
    if stoppage:
        return stoppage
    if not status.inputs:
        return "No inputs have been recorded since the detector came into use"
    changed = "the inputs have changed"
    if not status.budgets:
        return f"No error budget is in force{f', and {changed}' * status.drift}"
    if status.budget == BROKEN:
        return f"Too many accepted answers are wrong{f', and {changed}' * status.drift}"
    if status.budget == KEPT:
        return f"We are within the error budget{f', but {changed}' * status.drift}"
    if any(x.errors > x.limit * x.labels for x in status.budgets):
        also = f", and {changed}" * status.drift
        return f"There may be too many errors, though the checks are too few to be sure{also}"
    if status.drift:
        return "The inputs have changed, so the error budget may no longer hold"
    return "No sign of trouble, but too few labels to prove the budget"


def groups(status: Status, classes: Classes, gallery: Gallery) -> list[dict[str, Any]]:
    """The largest groups of unfamiliar inputs, with their examples."""
    found = []
    for at, group in enumerate(status.unfamiliar.head(GROUPS).to_dict("records")):
        previews = status.previews[at] if status.previews else ()
        examples = [{"id": str(key)} for key in group["examples"]]
        for example, preview in zip(examples, previews, strict=False):
            example |= gallery.if_readable(preview or b"")
        name = _name(classes, group["prediction"])
        found.append({"size": int(group["size"]), "name": name, "examples": examples})
    return found


def _curve(detector: Detector) -> list[tuple[float, float]]:
    """The share of inputs to review under each budget, up to the first that needs the least."""
    curve = detector._review_curve()
    in_force = (detector._policy.budget and detector._policy.budget.max_risk) or 0
    end = max(curve.max_risk[curve.review_share.argmin()], 1.5 * in_force, LEAST_AXIS)
    return offered(curve.max_risk, curve.review_share, in_force, end)


def offered(
    risks: np.ndarray, shares: np.ndarray, in_force: float, end: float
) -> list[tuple[float, float]]:
    """With few labels, luck may prove a budget but not a looser one. That is not offered."""
    steady = shares >= np.maximum.accumulate(shares[::-1])[::-1]
    kept = (steady | (risks == in_force)) & (risks <= end)
    return list(zip(risks[kept].tolist(), shares[kept].round(4).tolist(), strict=True))


def _days(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """The latest days, each with its place on an axis from 0 to 1. Idle days leave gaps."""
    dates = pd.DatetimeIndex(frame.index)
    recent = (dates.max() - dates).days < DAYS
    offsets = (dates[recent] - dates[recent].min()).days
    length = offsets.max() + 1
    step = -(-length // DAY_NAMES)
    return [
        row
        | {
            "name": f"{date.day} {date:%b}",
            "at": (offset + 0.5) / length,
            "width": 1 / length,
            "tick": (length - 1 - offset) % step == 0,
        }
        for date, offset, row in zip(dates[recent], offsets, _rows(frame[recent]), strict=True)
    ]


def _classes(frame: pd.DataFrame, classes: Classes) -> list[dict[str, Any]]:
    load = frame["inputs"] * frame["review_share"]
    ordered = frame.assign(load=load).sort_values(["drift", "load"], ascending=False).head(CLASSES)
    named = zip(ordered.index, _rows(ordered), strict=True)
    return [row | {"name": _name(classes, label)} for label, row in named]


def _rows(frame: pd.DataFrame) -> list[dict[Any, Any]]:
    """None stands for a missing figure."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _name(classes: Classes, label: Any) -> str:
    return label if isinstance(label, str) else classes.title(int(label))
