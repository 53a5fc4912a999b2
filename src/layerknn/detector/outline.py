"""What a detector's file says about the detector, read without the model and without SciPy."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from layerknn.detector import file
from layerknn.detector.budget import Budget
from layerknn.detector.guarantees import Guarantees


@dataclass(frozen=True)
class Outline:
    """Those of a `Judge`'s fields that describe it. Two of them are its origin's."""

    method: str
    k: int
    output_kind: str
    revision: str
    approximate: bool
    asked: Guarantees
    budget: Budget | None
    fitted_samples: int
    calibrated_samples: int
    missing: int
    cautious: bool
    screen: bool

    @classmethod
    def load(cls, path: Path) -> Self:
        return file.read(path, cls._from_json)

    @classmethod
    def _from_json(cls, content: dict[str, Any]) -> Self:
        asked = Guarantees.from_json(
            content.get("asked") or first_asked(content), content["classes"]
        )
        budget, sets = content["budget"], content["coverage"]
        return cls(
            **{name: content[name] for name in ("method", "k", "output_kind")},
            **{name: content["origin"][name] for name in ("revision", "approximate")},
            **{name: content.get(name, 0) for name in ("fitted_samples", "calibrated_samples")},
            asked=asked,
            budget=None if budget is None else Budget.from_json(budget, asked),
            missing=max((rule or {}).get("missing", 0) for rule in (budget, sets)),
            cautious=bool(content.get("cautious")),
            screen=bool(content.get("screen")),
        )


def first_asked(content: dict[str, Any]) -> dict[str, Any]:
    """The entry `asked` for a file of format 1, which has none."""
    asked = asdict(Guarantees())
    if content["budget"] is not None:
        asked |= {name: content["budget"][name] for name in ("max_risk", "confidence_level")}
    if content["coverage"] is not None:
        asked["coverage"] = content["coverage"]["coverage"]
    return asked
