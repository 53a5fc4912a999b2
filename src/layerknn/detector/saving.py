"""A detector as the content of a detector's file, in format 2, and back from 1 or 2."""

from dataclasses import asdict
from typing import Any

from layerknn.core import checks, outputs
from layerknn.core.classes import Classes, checked_names
from layerknn.core.neighbours import Origin
from layerknn.detector import file
from layerknn.detector.budget import Budget
from layerknn.detector.conformal import Coverage
from layerknn.detector.curve import ReviewCurve
from layerknn.detector.drift import DriftReference
from layerknn.detector.forecast import Forecast
from layerknn.detector.guarantees import ANSWERS, Guarantees
from layerknn.detector.leaks import Sketch
from layerknn.detector.ood import Novelty
from layerknn.detector.policy import Policy
from layerknn.detector.scorer import METHODS, Scorer
from layerknn.detector.screen import Screen

_COUNTS = ("fitted_samples", "calibrated_samples")
_PLAIN = ("method", "layers", "k", "output_kind", "cautious")


def to_json(scorer: Scorer, policy: Policy) -> dict[str, Any]:
    fields = vars(scorer) | vars(policy)
    records = {name: fields[name] for name in ("origin", "fitted_on", "asked", "coverage")}
    parts = {name: fields[name] for name in ("budget", "screen", "curve", "model", "ood", "drift")}
    return {
        **{name: fields[name] for name in (*_PLAIN, *_COUNTS)},
        "classes": scorer.classes.count,
        "class_names": scorer.classes.names,
        **{name: None if x is None else asdict(x) for name, x in records.items()},
        **{name: None if x is None else x.to_json() for name, x in parts.items()},
        "forecasts": {answer: asdict(x) for answer, x in fields["forecasts"].items()},
    }


def from_json(content: dict[str, Any]) -> tuple[Scorer, Policy]:
    """Raises what `stored.read` reports as damage."""
    if "forecast" in content:
        content = _upgraded(content)
    layers, origin = tuple(content["layers"]), Origin(**content["origin"])
    classes = checks.whole_number(content["classes"], "classes", 2, checks.MAX_CLASSES)
    known, screen = content["class_names"], content["screen"]
    names = (*layers, origin.metric, origin.revision)
    file.require(all(isinstance(name, str) for name in names), "a name is not text")
    file.require(isinstance(origin.approximate, bool), "its search mode is unknown")
    file.require(isinstance(content["cautious"], bool), "its rules are unknown")
    file.require(content["output_kind"] in outputs.KINDS, "its output kind is unknown")
    asked = Guarantees.from_json(content["asked"], classes)
    budget, sets, curve, drift = (content[x] for x in ("budget", "coverage", "curve", "drift"))
    file.require((budget is not None) == asked.budgeted, "its budget is not the one asked for")
    fields: dict[str, Any] = {
        **{name: content[name] for name in ("method", "output_kind", "cautious")},
        **{name: checks.whole_number(content[name], name, 0, 2**53) for name in _COUNTS},
        "layers": layers,
        "k": checks.whole_number(content["k"], "k", 1, checks.MAX_K),
        "classes": Classes(classes, None if known is None else tuple(checked_names(known))),
        "origin": origin,
        "model": METHODS[content["method"]].from_json(content["model"], len(layers), classes),
        "ood": Novelty.from_json(content["ood"], len(layers)),
        "forecasts": {x: Forecast.from_json(content["forecasts"][x], classes) for x in ANSWERS},
        "fitted_on": Sketch.from_json(content["fitted_on"], len(layers)),
        "asked": asked,
        "budget": None if budget is None else Budget.from_json(budget, asked),
        "coverage": None if sets is None else Coverage.from_json(sets, asked, classes),
        "screen": None if screen is None else Screen.from_json(screen, len(layers), classes),
        "curve": None if curve is None else ReviewCurve.from_json(curve),
        "drift": None if drift is None else DriftReference.from_json(drift, len(layers), classes),
    }
    rules = {name: fields.pop(name) for name in vars(Policy())}
    return Scorer(**fields), Policy(**rules)


def _upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 in the terms of format 2."""
    return {
        **content,
        **dict.fromkeys(_COUNTS, 0),
        "cautious": False,
        "forecasts": dict.fromkeys(ANSWERS, content["forecast"]),
        "asked": first_asked(content),
        **dict.fromkeys(("class_names", "screen", "curve", "drift")),
    }


def first_asked(content: dict[str, Any]) -> dict[str, Any]:
    """The entry `asked` for a file of format 1, which has none."""
    asked = asdict(Guarantees())
    if content["budget"] is not None:
        asked |= {name: content["budget"][name] for name in ("max_risk", "confidence_level")}
    if content["coverage"] is not None:
        asked["coverage"] = content["coverage"]["coverage"]
    return asked
