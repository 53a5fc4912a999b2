"""Joins the probabilities of words' tags into those of valid sequences, and so of entities.

It is a linear-chain conditional random field with a handful of weights: a temperature for the
words' own log probabilities, and a score for each kind of step from one tag to the next. An inner
tag can only follow a tag of its own type. A text begins and ends as if beside a plain word.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy

# The nine steps between plain, first and inner words, and one to a new entity of the same type.
WEIGHTS = 1 + 9 + 1
_STRENGTH = 2.0
# No word is taken to be surer than this, so that every text has a valid sequence.
_LEAST_LOG = -40
_LEAST = 1e-30


@dataclass(frozen=True, eq=False)
class Chain:
    """The words of some texts, one text after the other.

    Attributes:
        logs: Each word's own log probability of each tag, (words, tags).
        counts: Each text's number of words.
        weights: `WEIGHTS` of them. With zeros, the words are independent but for validity.
    """

    logs: np.ndarray
    counts: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, shares: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> Self:
        return cls(np.log(shares.clip(np.exp(_LEAST_LOG))), counts, weights)

    @cached_property
    def texts(self) -> np.ndarray:
        """The text of each word."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def marginals(self) -> np.ndarray:
        """The probability of each word's tags, given its whole text, (words, tags)."""
        found = np.empty_like(self.logs)
        for place, words in enumerate(self._places):
            before = found[words - 1] if place else np.eye(1, found.shape[1])
            found[words] = (before / self._totals[words]) @ self._steps * self._ahead[words]
        return found.clip(max=1)

    def likeliest(self) -> np.ndarray:
        """The tags of each text's likeliest sequence, by Viterbi's algorithm."""
        with np.errstate(divide="ignore"):
            steps = np.log(self._steps)
        best, tags = self._scores.copy(), np.zeros(len(self.logs), np.int64)
        for words in reversed(self._places):
            inner = words[~self._last[words]]
            best[words[self._last[words]]] += steps[:, 0]
            best[inner] += (steps + best[inner + 1, None]).max(axis=2)
        for place, words in enumerate(self._places):
            tags[words] = (steps[tags[words - 1] if place else 0] + best[words]).argmax(axis=1)
        return tags

    def valid(self, tags: np.ndarray) -> np.ndarray:
        """`tags` in which an inner one that continues no entity begins one."""
        return tags - (self._steps[self._before(tags), tags] == 0)

    def log_probability(self, tags: np.ndarray) -> np.ndarray:
        """That of each text's sequence of `tags`."""
        words = np.arange(len(tags))
        chances = self._following(words, self._before(tags), tags)
        return np.bincount(self.texts, np.log(chances.clip(_LEAST, 1)), len(self.counts))

    def of_entities(self, first: np.ndarray, last: np.ndarray, kind: np.ndarray) -> np.ndarray:
        """The probability of an entity of each `kind` from the word `first` to the word `last`."""
        after_first, after_inner, running = self._continuing
        second = np.minimum(first + 1, last)
        going_on = after_first[second, kind] * np.exp(running[last, kind] - running[second, kind])
        ending = 1 - np.where(
            last > first, after_inner[last + 1, kind], after_first[last + 1, kind]
        )
        return self.marginals[first, 1 + 2 * kind] * np.where(last > first, going_on, 1) * ending

    def likely(self, least: float) -> np.ndarray:
        """The first word, last word and kind of each entity with at least this probability."""
        after_first, after_inner, _ = self._continuing
        first, kind = (self.marginals[:, 1::2] >= least).nonzero()
        last, mass, found = first, self.marginals[first, 1 + 2 * kind], [np.empty((0, 3), int)]
        while len(first):
            going_on = (after_inner if len(found) > 1 else after_first)[last + 1, kind]
            found.append(np.column_stack([first, last, kind])[mass * (1 - going_on) >= least])
            kept = (mass := mass * going_on) >= least
            first, last, kind, mass = first[kept], last[kept] + 1, kind[kept], mass[kept]
        return np.concatenate(found)

    def fitted(self, truth: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The weights that suit the true tags best. Each text `counts` so much."""
        each, words, tags = counts[self.texts], np.arange(len(truth)), self.logs.shape[1]
        seen = np.zeros((tags, tags))
        np.add.at(seen, (self._before(truth), truth), each)
        np.add.at(seen, (truth[self._last], 0), each[self._last])

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            chain = type(self)(self.logs, self.counts, weights)
            before = np.roll(chain.marginals, 1, axis=0)
            before[self._first] = np.eye(1, tags)
            expected = chain._steps * ((before / chain._totals * each[:, None]).T @ chain._ahead)
            expected[:, 0] += each[self._last] @ chain.marginals[self._last]
            own = each @ ((chain.marginals * self.logs).sum(axis=1) - self.logs[words, truth])
            gradient = np.append(own, ((expected - seen) * self._kinds).sum(axis=(1, 2)))
            penalty = _STRENGTH * weights @ weights / 2
            return penalty - counts @ chain.log_probability(truth), gradient + _STRENGTH * weights

        bounds = [(-0.9, 2)] + [(-8, 8)] * (WEIGHTS - 1)
        return scipy.optimize.minimize(loss, self.weights, jac=True, bounds=bounds, tol=1e-4).x

    @cached_property
    def _first(self) -> np.ndarray:
        return np.diff(self.texts, prepend=-1) > 0

    @cached_property
    def _last(self) -> np.ndarray:
        return np.roll(self._first, -1)

    @cached_property
    def _places(self) -> list[np.ndarray]:
        """The first words of all texts, then their second ones, and so on."""
        order = np.argsort(-self.counts, kind="stable")
        starts = (self.counts.cumsum() - self.counts)[order]
        longer = np.searchsorted(-self.counts[order], -np.arange(self.counts.max(initial=0)))
        return [starts[:count] + place for place, count in enumerate(longer)]

    @cached_property
    def _kinds(self) -> np.ndarray:
        """Which steps from tag to tag each weight but the first is for."""
        tags = np.arange(self.logs.shape[1])
        roles, types = np.where(tags > 0, 2 - tags % 2, 0), (tags + 1) // 2
        plain = 3 * roles[:, None] + roles == np.arange(9)[:, None, None]
        return np.concatenate([plain, [(types[:, None] == types) & (roles == 1)]])

    @cached_property
    def _steps(self) -> np.ndarray:
        """The factor of each step, which is 0 for one that is not valid, (tags, tags)."""
        tags = np.arange(self.logs.shape[1])
        types, inner = (tags + 1) // 2, (tags > 0) & (tags % 2 == 0)
        valid = ~inner | (types[:, None] == types)
        return valid * np.exp(np.tensordot(self.weights[1:], self._kinds, 1))

    @cached_property
    def _scores(self) -> np.ndarray:
        return (1 + self.weights[0]) * self.logs

    @cached_property
    def _ahead(self) -> np.ndarray:
        """How well each of a word's tags suits it and the words after it, (words, tags)."""
        found = np.exp(self._scores)
        found[self._last] *= self._steps[:, 0]
        for words in reversed(self._places):
            inner = words[~self._last[words]]
            found[inner] *= found[inner + 1] @ self._steps.T
            found[words] /= found[words].sum(axis=1, keepdims=True)
        return found

    @cached_property
    def _totals(self) -> np.ndarray:
        """What turns `_ahead` into probabilities, for each tag of the word before."""
        return self._ahead @ self._steps.T

    @cached_property
    def _continuing(self) -> tuple[np.ndarray, ...]:
        """The chance that each word is an inner one after a first word, and after an inner word.

        Both have a further row for the end. The third is the running sum of the second's logs.
        """
        words, inner = np.arange(len(self.logs))[:, None], np.arange(2, self.logs.shape[1], 2)
        chances = (self._following(words, before, inner) for before in (inner - 1, inner))
        first, later = (
            np.pad(x.clip(max=1) * ~self._first[:, None], [(0, 1), (0, 0)]) for x in chances
        )
        return first, later, np.log(later.clip(_LEAST)).cumsum(axis=0)

    def _following(self, words: np.ndarray, before: np.ndarray, tags: np.ndarray) -> np.ndarray:
        """The chance of these words' `tags`, given the tag `before` each."""
        return self._steps[before, tags] * self._ahead[words, tags] / self._totals[words, before]

    def _before(self, tags: np.ndarray) -> np.ndarray:
        return np.where(self._first, 0, np.roll(tags, 1))
