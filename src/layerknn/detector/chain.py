"""Joins the probabilities of words' tags into those of valid sequences, and so of entities.

A sequence is valid if each inner tag follows a tag of its own type. Its probability is the product
over its words, divided by the sum of those products over all valid sequences. That is a Markov
chain, in which a word's tag depends on the tag before it and on the words that are still to come.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from layerknn.core.parts import OUTSIDE

# No tag is taken to be less likely than this, so that every text has a valid sequence.
_LEAST = 1e-18


@dataclass(frozen=True, eq=False)
class Chain:
    """The words of some texts, one text after the other.

    Attributes:
        shares: Each word's own probability of each tag, (words, tags).
        counts: Each text's number of words.
    """

    shares: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, shares: np.ndarray, counts: np.ndarray) -> Self:
        return cls(shares.clip(_LEAST), counts)

    @cached_property
    def texts(self) -> np.ndarray:
        """The text of each word."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def marginals(self) -> np.ndarray:
        """The probability of each word's tags, given its whole text, (words, tags)."""
        found = np.empty_like(self.shares)
        for place, words in enumerate(self._places):
            before = found[words - 1] if place else np.eye(1, found.shape[1], OUTSIDE)
            found[words] = (before / self._totals[words]) @ self._steps * self._ahead[words]
        return found.clip(max=1)

    def likeliest(self) -> np.ndarray:
        """The tags of each text's likeliest sequence, by Viterbi's algorithm."""
        steps, best = np.where(self._steps, 0, -np.inf), np.log(self.shares)
        for words in reversed(self._places[1:]):
            best[words - 1] += (steps + best[words, None]).max(axis=2)
        tags = np.zeros(len(best), np.int64)
        for place, words in enumerate(self._places):
            tags[words] = (steps[tags[words - 1] if place else OUTSIDE] + best[words]).argmax(
                axis=1
            )
        return tags

    def valid(self, tags: np.ndarray) -> np.ndarray:
        """`tags` in which an inner one that continues no entity begins one."""
        return tags - (self._steps[self._before(tags), tags] == 0)

    def log_probability(self, tags: np.ndarray) -> np.ndarray:
        """That of each text's valid sequence of `tags`."""
        words = np.arange(len(tags))
        chances = self._ahead[words, tags] / self._totals[words, self._before(tags)]
        return np.bincount(self.texts, np.log(chances.clip(_LEAST, 1)), len(self.counts))

    def of_entities(self, first: np.ndarray, last: np.ndarray, kind: np.ndarray) -> np.ndarray:
        """The probability of an entity of each `kind` from the word `first` to the word `last`."""
        running = np.log(self._continuing.clip(_LEAST)).cumsum(axis=0)
        going_on = np.exp(running[last, kind] - running[first, kind])
        return (
            self.marginals[first, 1 + 2 * kind] * going_on * (1 - self._continuing[last + 1, kind])
        )

    def likely(self, least: float) -> np.ndarray:
        """The first word, last word and kind of each entity with at least this probability."""
        first, kind = (self.marginals[:, 1::2] >= least).nonzero()
        last, mass, found = first, self.marginals[first, 1 + 2 * kind], [np.empty((0, 3), int)]
        while len(first):
            going_on = self._continuing[last + 1, kind]
            found.append(np.column_stack([first, last, kind])[mass * (1 - going_on) >= least])
            kept = (mass := mass * going_on) >= least
            first, last, kind, mass = first[kept], last[kept] + 1, kind[kept], mass[kept]
        return np.concatenate(found)

    @cached_property
    def _first(self) -> np.ndarray:
        return np.diff(self.texts, prepend=-1) > 0

    @cached_property
    def _places(self) -> list[np.ndarray]:
        """The first words of all texts, then their second ones, and so on."""
        order = np.argsort(-self.counts, kind="stable")
        starts = (self.counts.cumsum() - self.counts)[order]
        longer = np.searchsorted(-self.counts[order], -np.arange(self.counts.max(initial=0)))
        return [starts[:count] + place for place, count in enumerate(longer)]

    @cached_property
    def _steps(self) -> np.ndarray:
        """1 where the tag of the column may follow that of the row, and otherwise 0."""
        tags = np.arange(self.shares.shape[1])
        types, inner = (tags + 1) // 2, (tags != OUTSIDE) & (tags % 2 == 0)
        return (~inner | (types[:, None] == types)).astype(float)

    @cached_property
    def _ahead(self) -> np.ndarray:
        """How well each of a word's tags suits it and the words after it, (words, tags)."""
        found = self.shares.copy()
        for words in reversed(self._places[1:]):
            found[words - 1] *= found[words] @ self._steps.T
            found[words - 1] /= found[words - 1].sum(axis=1, keepdims=True)
        return found

    @cached_property
    def _totals(self) -> np.ndarray:
        """What turns `_ahead` into probabilities, for each tag of the word before."""
        return self._ahead @ self._steps.T

    @cached_property
    def _continuing(self) -> np.ndarray:
        """The chance that each word continues an entity of each type, and 0 after the last word."""
        chances = (self._ahead / self._totals)[:, 2::2].clip(max=1) * ~self._first[:, None]
        return np.pad(chances, [(0, 1), (0, 0)])

    def _before(self, tags: np.ndarray) -> np.ndarray:
        return np.where(self._first, OUTSIDE, np.roll(tags, 1))
