"""The status page for a manager, in a file of its own or in the app."""

from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerknn.core.classes import Classes
from layerknn.core.tasks import SINGLE
from layerknn.core.wording import command
from layerknn.detector.detector import Detector
from layerknn.run import FilePath, Run, RunState, checked_run
from layerknn.status.result import Status
from layerknn.web import cards, pages
from layerknn.web.gallery import Gallery

DAYS = 60
DAY_NAMES = 4
CLASSES = SEGMENTS = 1_000
GROUPS = 20
LEAST_AXIS = 0.04


def write_status(run: Run, path: FilePath, status: Status | None = None) -> Path:
    """Writes the status of `run` as one HTML file that needs nothing else, and returns its `path`.

    Args:
        status: One that the run gave, such as for a batch. By default, that of its journal now.
    """
    target, state = pages.destination(path), checked_run(run)._current()
    repository = state.repository
    found = content(status or state.status(), state, Gallery(repository))
    html, name = found.pop("html"), repository.path.resolve().name
    data = pages.as_json(pages.vocabulary(state.classes, cards.answerer(repository)) | found)
    pages.save(target, pages.render("status.html", html=html, json=data, run=name))
    return target


def content(status: Status, state: RunState, gallery: Gallery) -> dict[str, Any]:
    """The page's `html`, and what its script needs."""
    detector, classes = state.detector, state.classes
    limit = next((x.limit for x in status.budgets if x.kind == "max_risk"), None)
    curve = _curve(detector) if detector else []
    recorded = status.source == "journal" and status.inputs
    segments = status.to_frame("segment").head(SEGMENTS) if status._segmented else pd.DataFrame()
    html = pages.render(
        "status_body.html",
        status=status,
        words=pages.vocabulary(classes, cards.answerer(state.repository)),
        one_class=classes.task == SINGLE,
        made=datetime.now().astimezone(),
        limit=limit,
        curve=curve,
        days=_days(status._frames["day"](last=DAYS)) if recorded else [],
        segments=[
            x | {"name": y or "(none)"}
            for x, y in zip(_rows(segments), segments.index, strict=True)
        ],
        classes=_classes(status.to_frame("class"), classes) if status.inputs else [],
    )
    return {
        "html": html,
        "limit": limit,
        "curve": curve,
        "calibrate": command("calibrate", state.repository.path),
        "groups": groups(status, classes, gallery),
    }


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
    """The share of inputs to review under each budget, up to the first that needs the least.

    The detector's curve is for one overall budget. The others in force are taken to hold back the
    same part of what that accepts as they do now.
    """
    curve, policy = detector._review_curve(), detector._policy
    risks, shares, in_force = curve.max_risk, curve.review_share, policy.asked.max_risk or 0
    end = max(risks[shares.argmin()], 1.5 * in_force, LEAST_AXIS)
    if policy.budget and (load := policy.budget.review_share) is not None:
        alone = np.interp(in_force, risks, shares) if in_force else 0
        if policy.asked.class_risk or policy.asked.class_miss or policy.asked.by_segment:
            shares = 1 - (1 - shares) * min((1 - load) / max(1 - alone, 1e-9), 1)
        if in_force:
            risks, first = np.unique(np.append(in_force, risks), return_index=True)
            shares = np.append(load, shares)[first]
    return offered(risks, shares, in_force, end)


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
