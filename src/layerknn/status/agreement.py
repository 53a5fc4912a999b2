"""How often two people give one item the same answer, and whether one of them stands out.

Every guarantee supposes that people answer rightly. Where two disagree, at least one is wrong.

A reviewer is flagged on either of two one-sided tests, which share `FALSE_ALARM_RATE` with those of
all the others. By Fisher's exact test, their pairs disagree more often than the pairs without them,
whichever one partner is left out, since a careless partner would explain that too. Or, by the
binomial test, a third person has ruled against them more often than for them. Only the second test
can tell two people apart.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from layerknn.core import raw_labels
from layerknn.core.classes import Classes
from layerknn.core.tasks import SINGLE
from layerknn.core.wording import counted, percent
from layerknn.journal import answers, legend
from layerknn.journal.answers import Pair
from layerknn.journal.journal import Journal
from layerknn.status.binomial import interval, log_choose

# Only so many of the newest pairs count, so that a good year does not hide a careless month.
PAIRS = 2_000
FALSE_ALARM_RATE = 0.05
CONFUSIONS = 5


@dataclass(frozen=True)
class Concord:
    """How many `pairs` of answers there are, and in how many of them people `agreed`.

    Attributes:
        value: The share that agreed. It is NaN without any pair.
        low, high: Its exact 95% interval.
    """

    pairs: int
    agreed: int
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, pairs: Sequence[Pair]) -> Self:
        count, differed = len(pairs), sum(map(_differs, pairs))
        agreed = count - differed
        return cls(
            count, agreed, agreed / count if count else float("nan"), *interval(agreed, count)
        )


@dataclass(frozen=True)
class ReviewerAgreement:
    """One reviewer's pairs.

    Attributes:
        upheld, overruled: Their disagreements that a third person settled for and against them.
        flagged: Whether they differ from the others by more than chance explains.
    """

    name: str
    concord: Concord
    upheld: int
    overruled: int
    flagged: bool


@dataclass(frozen=True)
class Confusion:
    """Two `classes` by title, and the number of `pairs` in which each got one of the answers.

    Where labels have parts, they are the classes of parts that only one answer had. So one may be
    "(none)", and both are the same if two spans differed in length.
    """

    classes: tuple[str, str]
    pairs: int


@dataclass(frozen=True)
class Agreement:
    """What the blind second answers say about the reviewers.

    Attributes:
        overall: Of all pairs. Most are about doubtful inputs, which are the harder ones.
        accepted: Of the pairs about accepted answers, on which the budget is checked.
        reviewers: Those who agree least come first.
        confusions: The classes that people confuse most.
        disputed: The items that wait for a lead to settle them.
        max_risk: The budget, if there is one.
    """

    overall: Concord
    accepted: Concord
    reviewers: tuple[ReviewerAgreement, ...]
    confusions: tuple[Confusion, ...]
    disputed: int
    max_risk: float | None
    _task: str = SINGLE

    @property
    def flagged(self) -> tuple[str, ...]:
        """The names of the reviewers who stand out."""
        return tuple(x.name for x in self.reviewers if x.flagged)

    @property
    def over_budget(self) -> bool:
        """Whether people disagree more often than the budget allows errors, beyond chance."""
        return self.max_risk is not None and 1 - self.overall.high > self.max_risk

    @property
    def summary(self) -> str:
        """The overall agreement in a sentence, or nothing if no item has two answers."""
        if not (overall := self.overall).pairs:
            return ""
        return (
            f"Two reviewers gave the same answer to {overall.value:.1%} of "
            f"{counted(overall.pairs, 'item')} (95% interval {overall.low:.1%} to "
            f"{overall.high:.1%})."
        )

    @property
    def advice(self) -> tuple[str, ...]:
        """What a lead should do, in sentences."""
        found = [_about(x) for x in self.reviewers if x.flagged]
        if self.over_budget:
            accepted, (one, other) = self.accepted, self.confusions[0].classes
            differed = accepted.pairs - accepted.agreed
            among = f" ({differed:,} of the {accepted.pairs:,} accepted ones)"
            remedy = f'differ about "{other}", so write guidance for that class'
            if one not in (other, raw_labels.NOTHING):
                remedy = f'confuse "{one}" with "{other}", so write guidance for those classes'
                remedy += ", or merge them" * (self._task == SINGLE)
            found.append(
                f"Reviewers disagree about {1 - self.overall.value:.1%} of the items that two of "
                f"them answered{among if accepted.pairs else ''}. That is more often than the "
                f"budget of {percent(self.max_risk or 0)} allows errors, and the guarantee "
                f"supposes that they are right. They most often {remedy}."
            )
        if self.disputed:
            found.append(
                f"Settle the {counted(self.disputed, 'disagreement')} in the review app. Until "
                "then, each counts as an error of the served answer, and teaches nothing."
            )
        return tuple(found)

    @property
    def sentences(self) -> tuple[str, ...]:
        """The `summary`, if there is one, and the `advice`."""
        return tuple(filter(None, (self.summary, *self.advice)))


def of_journal(journal: Journal, classes: Classes, max_risk: float | None) -> Agreement:
    """The agreement at one moment of the journal."""
    with journal.snapshot():
        return of_pairs(answers.pairs(journal, PAIRS), classes, max_risk, answers.disputed(journal))


def of_pairs(
    pairs: Sequence[Pair], classes: Classes, max_risk: float | None, disputed: int = 0
) -> Agreement:
    names = sorted({name for pair in pairs for name in pair.reviewers})
    reviewers = [_reviewer(name, pairs, FALSE_ALARM_RATE / (2 * len(names))) for name in names]
    differing = (legend.empty(classes).confused(*x.labels) for x in pairs if _differs(x))
    confused = Counter((min(both), max(both)) for both in differing)

    def title(index: int) -> str:
        return raw_labels.NOTHING if index == legend.NOTHING else classes.title(index)

    confusions = [
        Confusion((title(one), title(other)), count)
        for (one, other), count in confused.most_common(CONFUSIONS)
    ]
    return Agreement(
        Concord.of(pairs),
        Concord.of([x for x in pairs if x.accepted]),
        tuple(sorted(reviewers, key=lambda x: x.concord.value)),
        tuple(confusions),
        disputed,
        max_risk,
        classes.task,
    )


def _differs(pair: Pair) -> bool:
    return pair.labels[0] != pair.labels[1]


def _reviewer(name: str, pairs: Sequence[Pair], alpha: float) -> ReviewerAgreement:
    own = [x for x in pairs if name in x.reviewers]
    others = Concord.of([x for x in pairs if name not in x.reviewers])
    partners = {partner for x in own for partner in x.reviewers} - {name}
    rests = (Concord.of([x for x in own if partner not in x.reviewers]) for partner in partners)
    stands_out = all(_worse(rest, others) <= alpha for rest in rests)
    ruled = [x for x in own if _differs(x) and x.settled in x.labels]
    upheld = sum(x.settled == x.labels[x.reviewers.index(name)] for x in ruled)
    loses = bool(ruled and special.bdtr(upheld, len(ruled), 0.5) <= alpha)
    return ReviewerAgreement(
        name, Concord.of(own), upheld, len(ruled) - upheld, stands_out or loses
    )


def _worse(own: Concord, others: Concord) -> float:
    """The chance of so few agreements among `own`, if all pairs were alike."""

    # This is scipy.stats.hypergeom, whose import would add half a second to every status.
    pairs, agreed = own.pairs + others.pairs, own.agreed + others.agreed
    counts = np.arange(own.agreed + 1)
    ways = log_choose(own.pairs, counts) + log_choose(others.pairs, agreed - counts)
    return float(np.exp(ways - log_choose(pairs, agreed)).sum())


def _about(reviewer: ReviewerAgreement) -> str:
    concord, settled = reviewer.concord, reviewer.upheld + reviewer.overruled
    ruled = f", and was overruled in {reviewer.overruled:,} of {counted(settled, 'dispute')}"
    return (
        f"{reviewer.name or 'A reviewer without a name'} agrees with a colleague on only "
        f"{concord.value:.1%} of {counted(concord.pairs, 'item')}{ruled if settled else ''}. "
        "Chance does not explain that, so go through their answers in the review app's history."
    )
