"""What a word's spelling says about whether it is in an entity. Many models ignore capitals."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from layerknn.core.observation import Observation
from layerknn.core.parts import OUTSIDE
from layerknn.detector.evidence import Candidates

PLAIN, CAPITAL, OPENING_CAPITAL, CAPITALS, NUMBER, SIGN = SHAPES = range(6)


@dataclass(frozen=True, eq=False)
class Spelling:
    """One feature for each shape but the plain one, which speaks for or against the tag O."""

    name: ClassVar[str] = "spelling"
    width: ClassVar[int] = len(SHAPES) - 1

    @classmethod
    def fit(cls, observation: Observation) -> Self:
        return cls()

    def features(self, observation: Observation, candidates: Candidates) -> np.ndarray:
        shapes = observation.parts["shapes"][:, None] == SHAPES[1:]
        return (candidates.classes == OUTSIDE)[:, :, None] & shapes[:, None]


def shapes_of(text: str, spans: np.ndarray) -> np.ndarray:
    """One of `SHAPES` for each word of a text."""
    words = [text[start:end] for start, end in spans.tolist()]
    return np.fromiter(map(_shape, words, [".", *words]), np.int8)


def _shape(word: str, before: str) -> int:
    if word[:1].isupper():
        if word.isupper() and len(word) > 1:
            return CAPITALS
        return OPENING_CAPITAL if before.endswith((".", "!", "?")) else CAPITAL
    if any(map(str.isdigit, word)):
        return NUMBER
    return PLAIN if any(map(str.isalpha, word)) else SIGN
