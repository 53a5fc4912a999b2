"""How far a second model's reply can be trusted, and what asking for one is likely to save.

A reply is taken to arise in one of five ways. The second model knows the true class, or it repeats
the detector's likeliest class, or the first model's, or it picks a plausible class, or any class.
Only the first tells anything new. So a reply multiplies the share of its class by a factor that is
large where the other four would hardly have given it, and is 1 for a model that never knows.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import scipy

from layerknn.core import checks
from layerknn.core.observation import NO_REPLY, Observation, PerInput
from layerknn.detector.forecast import Forecast
from layerknn.detector.guarantees import Guarantees, Rating
from layerknn.detector.logit import towards
from layerknn.detector.schema import Array, Share

_WAYS = 5
# Each way but the first counts as seen so often, so that no reply is ever taken for certain.
_PRIOR = 0.5
# In nats: by so much a model that knows must explain the replies better than one that never does.
_CONVINCING = 6.0
# The share of doubtful inputs that is asked about in any case, to find a model that has improved.
TRIAL = 0.05
# The parts of a budget that a forecast may be left with, since a proof needs room and a fit on few
# errors rates itself too well. Which of them it is shows only in the proof.
_USED = (0.6, 0.75, 0.9)
_MOST_DOUBT = 0.5
# Each pair counts as seen and as expected so often, so that a single input makes no habit.
_PAIR_PRIOR = 0.5
_NEGLIGIBLE, _MOST_PAIRS = 0.05, 20_000
_PairClasses = Annotated[np.ndarray, Array("pairs", least=0, most=checks.MAX_CLASSES, dtype=int)]
_PairCounts = Annotated[np.ndarray, Array("pairs", least=0)]


@dataclass(frozen=True, eq=False)
class Habits:
    """The classes that lie behind a reply more or less often than expected.

    A second model may always take one class for another. These are pairs of a reply and a true
    class, with how often each was `seen` and `expected`. The expectation is that for the very
    inputs that were labelled, so it does not matter that people see mostly the doubtful ones.
    """

    replies: _PairClasses
    labels: _PairClasses
    seen: _PairCounts
    expected: _PairCounts

    @classmethod
    def none(cls) -> Self:
        return cls(np.empty(0, int), np.empty(0, int), np.empty(0), np.empty(0))

    def faded(self, share: float) -> Self:
        return replace(self, seen=self.seen * share, expected=self.expected * share)

    def moved(self, places: np.ndarray) -> Self:
        """With each class at its entry of `places`."""
        return replace(self, replies=places[self.replies], labels=places[self.labels])

    def taught(self, replies: np.ndarray, truth: np.ndarray, shares: np.ndarray) -> Self:
        """With these labelled replies, after which the classes had `shares`, (n, classes)."""
        count, rows = shares.shape[1], np.flatnonzero((replies >= 0) & (truth >= 0))
        each = np.ones(len(rows)), (replies[rows], np.arange(len(rows)))
        by_reply = scipy.sparse.csr_array(each, shape=(count, len(rows)))
        new = np.arange(count) == truth[rows, None], shares[rows]
        seen, expected = (
            old + by_reply @ scipy.sparse.csr_array(x, dtype=float)
            for old, x in zip(self._tables(count), new, strict=True)
        )
        both = (seen + expected).tocoo()
        kept = np.argsort(-both.data, kind="stable")[:_MOST_PAIRS]
        kept = kept[both.data[kept] > _NEGLIGIBLE]
        if not len(kept):
            return self.none()
        pairs = both.row[kept].astype(int), both.col[kept].astype(int)
        return type(self)(*pairs, seen[pairs].round(4), expected[pairs].round(4))

    def corrected(
        self, replies: np.ndarray, shares: np.ndarray, truth: np.ndarray | None = None
    ) -> np.ndarray:
        """`shares`, (n, classes), in proportion to what they are after such replies.

        With `truth`, these inputs have been counted, and each is left out of its own correction.
        """
        seen, expected = (x[replies].toarray() for x in self._tables(shares.shape[1]))
        if truth is not None:
            seen = (seen - (np.arange(shares.shape[1]) == truth[:, None])).clip(0)
            expected = (expected - shares * (truth >= 0)[:, None]).clip(0)
        return shares * (seen + _PAIR_PRIOR) / (expected + _PAIR_PRIOR)

    def _tables(self, count: int) -> "list[scipy.sparse.csr_array]":
        pairs = self.replies, self.labels
        counts = self.seen, self.expected
        return [scipy.sparse.csr_array((x, pairs), shape=(count, count)) for x in counts]


@dataclass(frozen=True, eq=False)
class Reliability:
    """That of one second model.

    Attributes:
        name: What the model is, for messages.
        ways: The share of its replies that arises in each way.
        silence: The share of inputs for which it names no class.
        forecasts: The scorer's, as they are without any reply.
        counted: Whether the labelled inputs that it is to rate are among its `habits`.
    """

    name: str
    ways: Annotated[np.ndarray, Array(_WAYS, least=0, most=1)]
    silence: Share
    forecasts: dict[str, Forecast]
    habits: Habits
    counted: bool = False

    def __post_init__(self) -> None:
        if np.shape(self.ways) != (_WAYS,) or not self.ways[-1] > 0:
            raise ValueError("Expected a second model that may name any class")

    @classmethod
    def untried(cls, name: str, forecasts: dict[str, Forecast]) -> Self:
        """Its replies change nothing."""
        return cls(name, np.eye(_WAYS)[-1], 0.0, forecasts, Habits.none())

    @property
    def knows(self) -> float:
        return float(self.ways[0])

    def taught(
        self, replies: "Replies", counts: np.ndarray, chances: np.ndarray, step: float = 1.0
    ) -> Self:
        """That `step` of the way towards what suits these replies, each of which `counts` so much.

        `chances` are those of being labelled, which depend on the reply. How well the reply tells
        the label is not biased by that. How the reply follows from the label is, so there each
        stands for the unlabelled ones too.
        """
        if not len(counts):
            return self
        standing = counts / chances
        standing *= (standing * counts).sum() / np.square(standing).sum()
        named = replies.named
        silence = towards(self.silence, float(standing[~named].sum() / (standing.sum() + 1)), step)
        if not named.any():
            return replace(self, silence=silence)
        parts = replies[named], counts[named], standing[named]
        (ways, fit), (ignorant, other) = _likeliest(*parts, 0), _likeliest(*parts, 1)
        ways = ways if fit - other > _CONVINCING else ignorant
        return replace(self, ways=towards(self.ways, ways, step), silence=silence)

    def combined(self, rating: Rating, observation: Observation) -> np.ndarray:
        """The shares of `rating`, (n, classes + 1), after the replies of `observation`."""
        rows = np.flatnonzero(observation.reply_codes >= 0)
        shares, replies = rating.shares[rows], observation.reply_codes[rows]
        named = np.arange(len(rows)), replies
        shares[named] *= 1 + self.knows / self._guessed(shares, rating.first[rows])[named]
        shares /= shares.sum(axis=1, keepdims=True)
        truth = observation.truth[rows] if self.counted else None
        shares[:, :-1] = self.habits.corrected(replies, shares[:, :-1], truth)
        found = rating.shares.copy()
        found[rows] = shares / shares.sum(axis=1, keepdims=True)
        return found

    def imagined(self, rating: Rating, truth: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Replies such as it would give, from two uniform `draws` for each input, (n, 2)."""
        chances = self._guessed(rating.shares, rating.first)
        chances[truth >= 0, truth[truth >= 0]] += self.knows
        replies = (chances.cumsum(axis=1) < draws[:, :1]).sum(axis=1)
        silent = (draws[:, 1] < self.silence) | (replies == chances.shape[1])
        return np.where(silent, NO_REPLY, replies)

    def wanted(self, rating: Rating, asked: Guarantees, forecast: Forecast) -> np.ndarray:
        """Which inputs to ask about, by their `rating` so far. `forecast` is that with replies.

        A review costs 1. An accepted answer costs the reviews that its doubt takes from the budget,
        which is 1 at the threshold, and nothing while the budget has room for all answers.
        """
        ladder, rules = forecast.ladder, []
        for aim in np.multiply(_USED, asked.tightest):
            threshold = min(
                ladder.thresholds[ladder.risks <= aim].max(initial=2 * aim), _MOST_DOUBT
            )
            binding = ladder.risks[-1] > aim and threshold > aim
            rules.append((threshold, aim, 1 / (threshold - aim) if binding else 0.0))

        def cost(doubt: np.ndarray) -> np.ndarray:
            costs = [
                np.where(doubt <= most, price * (doubt - aim), 1) for most, aim, price in rules
            ]
            return np.mean(costs, axis=0)

        shares, rows = rating.shares[:, :-1], np.arange(len(rating.shares))
        answer = rating.second_opinion if asked.answer == "corrected" else rating.prediction
        guessed, own = self._guessed(rating.shares, rating.first), shares[rows, answer]
        # For each possible reply: its chance, and that of its being right, and of the answer's.
        chances, named = guessed + self.knows * shares, (guessed + self.knows) * shares
        right = guessed * own[:, None]
        right[rows, answer] = named[rows, answer]
        if asked.answer == "corrected":
            right = np.maximum(right, named)
        after = np.average(cost(1 - right / chances), axis=1, weights=chances)
        saving = np.maximum(cost(1 - own) - after, 0) * (1 - self.silence)
        # The late digits of a share are as good as random, and the same when the input comes again.
        tried = (1 - own > rules[0][0]) & (own * 997 % 1 < TRIAL) & (asked.ask_cost < 1)
        wanted = (saving >= asked.ask_cost) | tried
        return wanted if rating.far is None else wanted & ~rating.far

    def _guessed(self, shares: np.ndarray, first: np.ndarray) -> np.ndarray:
        """The chance of each reply, (n, classes), from the ways that do not know the truth."""
        each = zip(self.ways[1:], _guesses(shares, first), strict=True)
        return np.asarray(sum(share * chances for share, chances in each))


@dataclass(frozen=True, eq=False)
class Replies(PerInput):
    """Labelled inputs that were asked about, reduced to what tells a model's reliability.

    Attributes:
        named: Whether the reply named a class.
        given_label: The chance of the reply in each way, if the label is known, (n, ways).
        given_input: The same before the label is known.
    """

    named: np.ndarray
    given_label: np.ndarray
    given_input: np.ndarray

    @classmethod
    def of(cls, rating: Rating, replies: np.ndarray, truth: np.ndarray) -> Self:
        """`rating` is the one from before the replies."""
        at = np.arange(len(replies)), replies.clip(0)
        guessed = [x[at] for x in _guesses(rating.shares, rating.first)]
        known, expected = replies == truth, rating.shares[at]
        return cls(replies >= 0, *(np.column_stack([x, *guessed]) for x in (known, expected)))


def _guesses(shares: np.ndarray, first: np.ndarray) -> list[np.ndarray]:
    """The chance of each reply, (n, classes), in each way but the first."""
    known = shares[:, :-1]
    # A class that was only just added has no share, and must change no other's.
    classes, roots, rated = np.arange(known.shape[1]), np.sqrt(known) + 1e-30, (known > 0) + 1e-12
    return [
        classes == known.argmax(axis=1)[:, None],
        classes == first[:, None],
        roots / roots.sum(axis=1, keepdims=True),
        rated / rated.sum(axis=1, keepdims=True),
    ]


def _likeliest(
    replies: Replies, counts: np.ndarray, standing: np.ndarray, ruled_out: int
) -> tuple[np.ndarray, float]:
    """The shares of the ways, of which the first are `ruled_out`, and their log likelihood."""

    def shares(point: np.ndarray) -> np.ndarray:
        return np.pad(scipy.special.softmax(point), (ruled_out, 0))

    def loss(point: np.ndarray) -> float:
        ways = shares(point)
        with_label, without = (np.log(x @ ways) for x in (replies.given_label, replies.given_input))
        fit = counts @ (with_label - without) + standing @ with_label
        return -fit - _PRIOR * np.log(ways[1:]).sum()

    count = _WAYS - ruled_out
    found = scipy.optimize.minimize(loss, np.zeros(count), bounds=[(-15, 15)] * count)
    return shares(found.x), -found.fun
