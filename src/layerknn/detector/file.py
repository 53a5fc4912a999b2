"""The detector's file: a scorer and a policy as JSON, with a format version and a checksum.

A journal knows a detector by the `checksum` of its `to_json`. So what that gives for a stored
detector must never change, not even from 0 to 0.0.

The file has `format`, `version`, and `sha256`, the `checksum` of the other keys. Those are the
fields of `Scorer` and `Policy`, whose annotations say what each holds:

- `method`, `layers`, `k`, `output_kind`, `classes` and `class_names` say what it was fitted on, and
  so what it takes. Without a model, `output_kind` is "none".
- `origin` has the metric, the revision and the search mode for which its guarantees hold.
- `model` has the sources of evidence with their scales, the weights and biases, and `caution`: the
  corrections for far and unknown inputs. For the paper's method it is the regression, and with a
  `task` a `TagModel` or a `SpanModel`.
- `ood` has the scales of `ood_score`, the held-out scores behind `ood_p_value`, and the limit
  beyond which an input is far. `cautious` says whether it refuses far inputs and likely errors, and
  never gives an empty set.
- `forecasts` has the error probabilities on the fitting data, from which a proof takes its
  candidate thresholds, and `fitted_on` the hashes that recognise that data.
- `asked` has the guarantees. `budget` and `coverage` have the thresholds behind `accepted` and
  `prediction_set`, and how many samples are missing, or are null.
- `curve` has the review load at other budgets, beside softmax's, or is null.

The docstrings of those two classes describe the other keys. Those of `schema.ADDED` are written
only where they hold something, and `upgrade` shows what format 1 lacks.
"""

import hashlib
import json
from dataclasses import dataclass, make_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import numpy as np
from msgspec import Meta

from layerknn.core import checks, files, outputs
from layerknn.core.classes import Classes
from layerknn.core.errors import Error
from layerknn.core.tasks import SINGLE, TASKS
from layerknn.detector import schema
from layerknn.detector.forecast import ReviewCurve
from layerknn.detector.guarantees import ANSWERS, Guarantees
from layerknn.detector.ood import TERMS_WITHOUT_PATTERN
from layerknn.detector.policy import Policy
from layerknn.detector.scorer import METHODS, PART_MODELS, Scorer

FORMAT = "layerknn detector"
VERSION = 3
MAX_BYTES = 2**28
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


@dataclass
class _Dimensions:
    """The entries that the types and shapes of the others depend on."""

    method: str
    layers: tuple[str, ...]
    classes: Annotated[int, Meta(ge=1, le=checks.MAX_CLASSES)]
    class_names: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    task: str = SINGLE


def write(path: Path, scorer: Scorer, policy: Policy) -> None:
    """Replaces `path` atomically."""
    content = to_json(scorer, policy)
    document = {"format": FORMAT, "version": VERSION, "sha256": checksum(content), **content}
    with files.replacing(path) as temporary:
        temporary.write_text(json.dumps(document) + "\n", encoding="ascii")


def read(path: Path) -> tuple[Scorer, Policy]:
    """Reads a file of any format up to `VERSION`. Whatever it cannot use is reported as damage."""
    try:
        with path.open("rb") as file:
            _require(path.stat().st_size <= MAX_BYTES, "it is too large")
            content = json.load(file)
        _require(content.pop("format") == FORMAT, "it has another format")
        version = content.pop("version")
        if isinstance(version, int) and version > VERSION:
            raise Error(
                f"{path} has detector format {version}, and this layerknn reads up to {VERSION}. "
                "Upgrade layerknn."
            )
        _require(version in range(1, VERSION + 1), "its version is unknown")
        _require(content.pop("sha256") == checksum(content), "its checksum does not match")
        return _from_json(upgrade(content) if version == 1 else content)
    except OSError as error:
        raise Error(f"Cannot read the detector {path}: {error.strerror}.") from error
    except _DAMAGE as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise Error(
            f"{path} is damaged or is not a detector ({cause}). Restore it or fit again."
        ) from error


def checksum(content: dict[str, Any]) -> str:
    """Hashes the values alone, so that indenting the file or changing line ends does no harm."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def to_json(scorer: Scorer, policy: Policy) -> dict[str, Any]:
    """The fields of both, side by side."""
    entries = vars(scorer) | vars(policy)
    entries |= {"classes": scorer.classes.count, "class_names": scorer.classes.names}
    entries["task"] = scorer.classes.task
    if budget := policy.budget:
        entries["budget"] = {name: x for name, x in vars(budget).items() if name != "asked"}
    if curve := policy.curve:
        # JSON has no NaN.
        entries["curve"] = {name: np.nan_to_num(x, nan=-1) for name, x in vars(curve).items()}
    return schema.plain(entries)


def upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """Restates a file of format 1 in format 2, so that the detector answers as it always did.

    Format 2 is a part of format 3, and is read alike.
    """
    outline: _Dimensions = schema.converted(content, _Dimensions)
    new: dict[str, Any] = content | dict.fromkeys(("class_names", "screen", "curve", "drift"))
    new |= {"cautious": False, "fitted_samples": 0, "calibrated_samples": 0}
    new["asked"] = schema.plain(Guarantees())
    if (budget := content["budget"]) is not None:
        new["asked"] |= {name: budget[name] for name in ("max_risk", "confidence_level")}
        new["budget"] = {
            "threshold": budget["threshold"],
            "class_thresholds": [],
            "miss_thresholds": [],
            "missing": 0,
            "review_share": None,
            "softmax_review_share": None,
        }
    if (coverage := content["coverage"]) is not None:
        new["asked"]["coverage"] = coverage["coverage"]
        new["coverage"] = coverage | {"missing": 0, "absent": []}
    if outline.method == "evidence":
        new["model"] = model = content["model"] | {"caution": None}
        model["sources"] = {"neighbours": {"units": model.pop("units")}}
    new["ood"] = content["ood"] | {"pattern": None, "measured": False}
    new["ood"] |= {"terms": TERMS_WITHOUT_PATTERN, "limit": 1e99}
    new["fitted_on"] = {
        "exact": {"hashes": content["fitted_on"], "repeats": 0.0},
        "rough": {"hashes": [], "repeats": 0.0},
        "layer": 0,
    }
    ladder = new.pop("forecast")
    accepted = schema.converted(ladder["accepted"], list[schema.Share])
    forecast = {
        # It has no answers, so all classes count alike.
        "answers": np.arange(len(accepted)) % outline.classes,
        "doubts": ladder["thresholds"],
        "weights": np.diff(accepted, prepend=0).clip(1e-12),
    }
    return new | {"forecasts": dict.fromkeys(ANSWERS, forecast)}


def _from_json(content: dict[str, Any]) -> tuple[Scorer, Policy]:
    outline: _Dimensions = schema.converted(content, _Dimensions)
    checks.choice(outline.method, "method", METHODS)
    checks.choice(outline.task, "task", TASKS)
    model = PART_MODELS.get(outline.task, METHODS[outline.method])
    if content["budget"] is not None:
        content["budget"]["asked"] = content["asked"]
    types: dict[str, Any] = {}
    for part in (Scorer, Policy, _Dimensions):
        types |= get_type_hints(part, include_extras=True)
    kind = make_dataclass("Content", (types | {"model": model}).items())
    found: Any = schema.read(content, kind, layers=len(outline.layers), classes=outline.classes)
    entries = vars(found)
    entries["classes"] = Classes(
        outline.classes, entries.pop("class_names"), task=entries.pop("task")
    )
    policy = Policy(**{name: entries.pop(name) for name in vars(Policy())})
    if policy.curve:
        columns = (np.where(x < 0, np.nan, x) for x in vars(policy.curve).values())
        policy = replace(policy, curve=ReviewCurve(*columns))
    scorer = Scorer(**entries)
    _check_agreement(scorer, policy)
    return scorer, policy


def _check_agreement(scorer: Scorer, policy: Policy) -> None:
    """Refuses entries that are each of the right type, but do not go together."""
    asked, layers, classes = policy.asked, len(scorer.layers), scorer.classes.count
    checks.choice(scorer.output_kind, "output_kind", [*outputs.KINDS, outputs.NO_MODEL])
    checked = Guarantees().amended(replace(scorer.classes, names=None), **asked.arguments())
    _require(checked == asked, "its guarantees are out of order")
    _require(scorer.forecasts.keys() == set(ANSWERS), "a forecast is missing")
    unaided = scorer.unaided.forecasts
    _require(unaided.keys() == set(ANSWERS), "a forecast is missing")
    forecasts = *scorer.forecasts.values(), *unaided.values()
    known = all((x.answers <= classes).all() for x in forecasts)
    _require(known, "a forecast has an unknown class")
    if second := scorer.reliability:
        named = np.append(second.habits.replies, second.habits.labels)
        _require(
            max(named, default=0) < classes and not second.counted, "a habit has an unknown class"
        )
    unrated = list(scorer.unrated)
    in_order = unrated == sorted(set(unrated)) and max(unrated, default=0) < classes
    fewest = 2 if scorer.classes.task == SINGLE else 1
    _require(in_order and classes - len(unrated) >= fewest, "its added classes are out of order")
    changed = [x for meaning in scorer.meanings for x in meaning[:2]]
    _require(max(changed, default=0) < classes, "a change of meaning has an unknown class")
    _require(scorer.fitted_on.layer < layers, "its sketch is of an unknown layer")
    _require((policy.budget is not None) == asked.budgeted, "its budget is not the one asked for")
    aided = scorer.reliability is not None and asked.budgeted
    _require((policy.fallback is not None) == aided, "it has no rule for a lacking reply")
    if budget := policy.budget:
        _require(budget.is_for(asked), "its thresholds are not those of its budgets")
    if sets := policy.coverage:
        shape = (classes,) if asked.coverage_by_class else ()
        same = sets.coverage == asked.coverage and np.shape(sets.threshold) == shape
        _require(same, "its coverage is not the one asked for")
        _require(max(sets.absent, default=0) < classes, "its sets have an unknown class")
    if policy.screen:
        checks.choice(policy.screen.answer, "answer", ANSWERS)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
