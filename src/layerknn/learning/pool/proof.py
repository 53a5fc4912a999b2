"""The proof that few of a pool's labels are wrong, from inputs that were drawn at random.

An *attempt* fixes a guess for every input. A draw then takes one of the inputs that nobody has been
asked about, with a chance q that is stored before its answer is known. If R of those guesses are
wrong, X = wrong / q has the mean R. So for a stake s below every such chance, the factor

    1 + s · (R − X)

is positive and has the mean 1, whatever came before. By Ville's inequality, the product of the
factors ever reaches 1 / alpha with probability at most alpha. Each R is at least the number of
guesses that are wrong today, plus the errors that people have found since that draw, less the
inputs that were asked about before it and have no answer. Solving for the first bounds it.

So the bound may be looked at after every answer, and people may take over any inputs between two
draws. It is worked out from the answers as they stand, and a draw without one counts as wrong.
The product may also stop just before such a draw, so new draws take back nothing that was proved.
Only other guesses need another attempt, and the attempts share alpha.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

# Nearly every pool is proved by its first attempt.
_FIRST_SHARE = 0.85
# A draw's chance goes with the root of its doubt plus this, so that no sure guess escapes.
_FLOOR = 0.02
# The stakes to choose from, as shares of the smallest chance.
_STAKES = np.array([0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9])
_QUANTILES = 256


def needed(alpha: float, attempt: int) -> float:
    """The logarithm of the product that proves an attempt. They are numbered from 1."""
    share = _FIRST_SHARE if attempt == 1 else (1 - _FIRST_SHARE) / (attempt * (attempt - 1))
    return -math.log(alpha * share)


@dataclass(frozen=True, eq=False)
class Audit:
    """All inputs that people were asked about, in that order.

    Attributes:
        chances, stakes: Those of this attempt's draws. The other inputs have the stake 0.
        wrong: Whether the answer differs from the attempt's guess. It is false without an answer.
        missing: Whether there is no answer.
        erased: Whether it has left the pool.
    """

    chances: np.ndarray
    stakes: np.ndarray
    wrong: np.ndarray
    missing: np.ndarray
    erased: np.ndarray

    def evidence(self, errors: int) -> float:
        """The logarithm of the product, at least, if so many guesses are wrong today."""
        return float(self._factors(errors).sum())

    def best_evidence(self, errors: int) -> float:
        """As `evidence`, but the product may stop before any draw that has no answer."""
        factors = self._factors(errors)
        earlier = (factors.cumsum() - factors)[self.missing[self.stakes > 0]]
        return float(earlier.max(initial=factors.sum()))

    def _factors(self, errors: int) -> np.ndarray:
        """The logarithm of each draw's factor."""
        drawn, waiting = self.stakes > 0, self.missing & ~self.erased
        least = errors + self.wrong[::-1].cumsum()[::-1] - (waiting.cumsum() - waiting)
        seen = (self.wrong | self.missing)[drawn] / self.chances[drawn]
        return np.log1p(self.stakes[drawn] * (least[drawn].clip(0) - seen))

    def bound(self, needed: float, guesses: int) -> int:
        """How many of the `guesses`, which are the labels without an answer, are wrong at most."""
        return bisect_left(range(guesses), needed, key=lambda x: self.best_evidence(x + 1))


def weights(doubts: np.ndarray) -> np.ndarray:
    """Draws favour doubtful guesses. They tell most, and an error that is found is mended."""
    return np.sqrt(doubts + _FLOOR)


def draw(
    doubts: np.ndarray, count: int, boldness: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """`count` positions one after the other, the chance that each had, and the stake of all."""
    sizes = weights(doubts.astype(float))
    # The order in which exponential clocks ring is that of draws without replacement.
    order = np.argsort(random.exponential(size=len(sizes)) / sizes)
    left = sizes[order][::-1].cumsum()[::-1]
    return order[:count], (sizes[order] / left)[:count], float(boldness * sizes.min() / left[0])


def effort(doubts: np.ndarray, count: float, spare: float, lacking: float) -> tuple[float, float]:
    """How many draws a proof is likely to take, and the boldness with which it takes fewest.

    Args:
        doubts: A sample, in ascending order, of those of the `count` inputs to draw from.
        spare: The number of their guesses that may be wrong.
        lacking: What the evidence still lacks.
    """
    if count <= spare or not len(doubts):
        return 0.0, 0.0
    groups = np.array_split(doubts, min(_QUANTILES, len(doubts)))
    members, wrong = np.array([(len(x), x.mean()) for x in groups]).T
    sizes = weights(wrong)
    shares = members * sizes / (members @ sizes)
    chances = sizes / (members @ sizes) * len(doubts) / count
    stakes, draws = _STAKES[:, None] * chances.min(), np.zeros((len(_STAKES), 1))
    for _ in range(3):
        # On average, half of the errors that the draws find come after any one of them.
        least = max(spare + 1, 0) + draws * (shares @ wrong) / 2
        gains = (1 - wrong) * np.log1p(stakes * least)
        gains += wrong * np.log1p(stakes * (least - 1 / chances))
        draws = np.minimum(lacking / (gains @ shares).clip(1e-12), count - spare)[:, None]
    return float(draws.min()), float(_STAKES[draws.argmin()])
