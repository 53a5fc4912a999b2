"""Decides which labelled samples a proof or a measured error rate may count.

Real traffic repeats itself and its training data, and a proof has to weigh each input as often as
it comes. So nothing is left out while chance explains the copies.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from layerknn.core.errors import ArgumentError, Either, warn
from layerknn.core.observation import Observation, concatenate, first_classes
from layerknn.core.outputs import NO_MODEL
from layerknn.core.parts import to_matrix
from layerknn.detector import repeats
from layerknn.detector.guarantees import Guarantees
from layerknn.detector.repeats import Sketch
from layerknn.detector.scorer import LEAST_SAMPLES

# What is left of nearly all training data is more likely to be its unrecognised part than new.
_LEAST_SHARE = 0.1
# The stored samples are the harder ones if chance gives them so many errors this seldom. An error
# or two among them may be inputs that equal a row by accident.
_HARDER, _LEAST_ERRORS = 0.006, 3
# The chance of calling a class absent that chance has left out, and a common class's share of rows.
_FALSE_ALARMS, _COMMON = 0.001, 0.1
_REMEDY = "Use labelled data that neither the model nor the detector has learnt from."


@dataclass(frozen=True, eq=False)
class Admission:
    """What speaks against each of n labelled samples.

    Attributes:
        repeated: Marks the further copies of a sample that was duplicated.
        stored: Marks those of the others that are stored rows.
        fitted: The share that the detector was fitted on.
    """

    observation: Observation
    repeated: np.ndarray
    stored: np.ndarray
    fitted: float
    _recurring: np.ndarray

    @classmethod
    def of(cls, observation: Observation, fitted_on: Sketch | None = None) -> Self:
        table, truth = observation.table, observation.truth
        stored, recurring = np.zeros((2, len(table)), bool)
        if not len(table):
            return cls(observation, stored, stored, 0, recurring)
        inputs, known = repeats.inputs_of(observation), repeats.twins(table)[:, 0]
        repeated = repeats.duplicates(inputs, truth, ~known, _natural_repeats(observation, known))
        # Blank inputs are all alike, and lie at no distance from anything.
        repeated &= ~observation.blank
        if not len(rows := np.flatnonzero(~repeated & ~observation.blank)):
            return cls(observation, repeated, stored, 0, recurring)
        once = table[rows]
        fitted = fitted_on.recognised(once) if fitted_on else 0
        if (copies := repeats.copies(once)).any():
            samples = repeats.samples_of(inputs[rows], truth[rows])
            # A stored row brings its own label, and explains one copy. The others came by
            # themselves, as they do where the training data was rid of its repeats.
            alike = (copies & observation.agreeing[rows].any(axis=1)).sum(axis=1)
            explained = repeats.ranks(samples) < alike
            if not repeats.are_natural(inputs[rows], samples):
                explained = alike > 0
            stored[rows] = explained | copies.all(axis=1)
            recurring[rows] = (np.bincount(samples)[samples] > 1) | (copies.sum(axis=1) > 1)
        return cls(observation, repeated, stored, fitted, recurring)

    @property
    def fresh(self) -> np.ndarray:
        """Marks the samples against which nothing speaks."""
        return ~(self.repeated | self.stored)

    @property
    def counted(self) -> np.ndarray:
        """Marks the samples that a proof counts.

        A stored input that recurs will come again, so the model's errors on it stay in. Leaving
        out right answers alone can only make a proof harder.
        """
        return self.fresh | (self.stored & self._recurring & self.observation.wrong)

    def obstacle(self, kept: np.ndarray) -> str | None:
        """Why the samples `kept`, `fresh` or `counted`, cannot stand for later inputs, if so."""
        if self.fitted:
            # A fit may have taken the hardest samples, and keeps no list of them.
            return (
                f"About {self.fitted:.0%} of these samples were also used to fit the detector, so "
                "the figures would be too good."
            )
        left, stored = int(self.fresh.sum()), int(self.stored.sum())
        if self.fresh.all():
            return None
        if left < max(LEAST_SAMPLES, _LEAST_SHARE * (left + stored)):
            return f"{self._causes} That leaves {left:,}, which is too few."
        if stored and self._are_harder(self.stored & ~kept):
            return f"{self._causes} The stored ones are the hardest, so the rest would flatter."
        return None

    def require(self, kept: np.ndarray) -> None:
        """Refuses data that has an `obstacle`, and otherwise tells what is left out."""
        if obstacle := self.obstacle(kept):
            raise ArgumentError(f"{obstacle} {_REMEDY}{self._hint}")
        if not self.fresh.all():
            warn(f"{self._causes} They were left out, and {self.fresh.sum():,} remain.{self._hint}")

    @property
    def _hint(self) -> str:
        """Training data without its repeats makes inputs that recur look like a leak."""
        recur = self._recurring[self.stored].sum() > self.stored.sum() / 4
        return " If you removed the training data's repeats, build with them." if recur else ""

    @property
    def _causes(self) -> str:
        causes = {
            "are in the repository, so they look like training data": self.stored.sum(),
            "are duplicates of others": self.repeated.sum(),
        }
        found = ", and ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        return f"Of these {len(self.observation):,} samples, {found}."

    def _are_harder(self, dropped: np.ndarray) -> bool:
        """Whether those samples err more than the rest, as do the ones that `learn` stores."""
        from scipy.stats import hypergeom

        wrong = self.observation.wrong
        stored, both = wrong[dropped], wrong[~self.repeated]
        chance = hypergeom.sf(stored.sum() - 1, len(both), both.sum(), len(stored))
        return bool(stored.sum() >= _LEAST_ERRORS and chance < _HARDER)


def _natural_repeats(observation: Observation, known: np.ndarray) -> float:
    """The most repeats of inputs that are not stored which independent draws make likely.

    Among n samples and N stored rows, an input of the probability p is expected to give at most
    e^(−Np)·(np)²/2 such repeats, and at least np·Np·e^(−Np) samples that are stored.
    """
    if (counts := observation.table._counts) is None:
        return math.inf
    return (known.sum() + 1) * len(observation) / (2 * max(counts.sum(), 1))


def for_proof(
    observation: Observation, asked: Guarantees, fitted_on: Sketch | None = None
) -> np.ndarray:
    """Marks the samples to fit or calibrate on. Data that cannot give `asked` is refused."""
    admission = Admission.of(observation, fitted_on)
    admission.require(admission.counted)
    if absent := absent_classes(observation[admission.counted]):
        lack = (
            f"None of these {len(observation):,} samples is of "
            f"{observation.table._classes.phrase(absent)}, though the repository has such rows."
        )
        remedy = "Draw held-out data at random from all inputs, and enough to have a rare class."
        if asked.budgeted:
            raise ArgumentError(
                f"{lack} A budget would not hold for later inputs that are. {remedy} If a class "
                "no longer occurs, remove its rows from the repository."
            )
        sets = ", and such a class is in every prediction set" * bool(asked)
        warn(f"{lack} Error probabilities may be off for later inputs that are{sets}. {remedy}")
    return admission.counted


def for_status(blocks: Iterator[Observation], fitted_on: Sketch) -> Iterator[Observation]:
    """The fresh samples of a labelled batch, or all without their labels if those would flatter."""
    first = next(blocks)
    if first.labels is None:
        yield first
        yield from blocks
        return
    admission = Admission.of(whole := concatenate([first, *blocks]), fitted_on)
    if obstacle := admission.obstacle(admission.fresh):
        yield _unlabelled(whole, obstacle)
    else:
        admission.require(admission.fresh)
        yield whole[admission.fresh]


def for_report(observation: Observation, fitted_on: Sketch) -> Observation:
    """A report lists every input, so it does without the labels if they would flatter."""
    if observation.labels is None:
        return observation
    admission = Admission.of(observation, fitted_on)
    if admission.fitted or admission.stored.sum() > _LEAST_SHARE * (~admission.repeated).sum():
        return _unlabelled(observation, admission.obstacle(admission.fresh) or admission._causes)
    return observation


def _unlabelled(observation: Observation, cause: str) -> Observation:
    warn(f"{cause} The labels were not used. {_REMEDY}")
    return replace(observation, labels=None)


def refuse_if_memorised(observation: Observation) -> None:
    """Refuses samples on which the model hardly errs, though their neighbours show them to be hard.

    One layer may hold the model's own answers, so the layer whose neighbours do best is no witness.
    """
    if observation.outputs.kind == NO_MODEL:
        return
    count, errors = len(observation), int(observation.wrong.sum())
    missed = np.sort(observation.outvoted.sum(axis=0))
    hard = max(0.1 * count, 10 * (errors + 1))
    flawless = errors <= 0.002 * count and missed[-1] >= hard
    if flawless or (errors <= 0.01 * count and missed[:2][-1] >= hard):
        raise ArgumentError(
            f"The model gets {errors:,} of these {count:,} samples wrong, where a vote of their "
            f"neighbours gets up to {missed[-1]:,} wrong. So it seems to have been trained on "
            "them, and a guarantee would not hold. Build the run from them and fit it on other "
            "labelled data. If the model has really never seen them, give ",
            Either("really_unseen=True", "--really-unseen"),
            ".",
        )


def absent_classes(observation: Observation) -> tuple[int, ...]:
    """The classes that have stored rows but no label here, unless chance explains that.

    The first rows of a sorted file have such gaps.
    """
    classes, truth = observation.class_count, first_classes(observation.truth)
    neighbours = observation.table.labels
    if (stored := observation.table._counts) is None:
        stored = np.bincount(neighbours[neighbours >= 0])
    known = truth[truth >= 0]
    lacking = np.setdiff1d(np.flatnonzero(stored), known)
    if observation.truth.dtype == object:  # A class may be there, though never as the first.
        lacking = np.setdiff1d(lacking, to_matrix(observation.truth, classes).nonzero()[1])
    if np.isin(np.bincount(known), (1, 2)).sum() >= 3:
        # Traffic with several rare classes has rarer ones too, however many rows those have.
        lacking = lacking[stored[lacking] >= _COMMON * stored.sum()]
    if not len(lacking) or not len(known):
        return ()
    # Any set of as many classes could have been the absent one.
    sets = math.lgamma(classes + 1) - sum(
        math.lgamma(x + 1) for x in (len(lacking), classes - len(lacking))
    )
    present = max(1 - stored[lacking].sum() / stored.sum(), 1e-300)
    unlikely = sets + len(known) * math.log(present) < math.log(_FALSE_ALARMS)
    return tuple(lacking.tolist()) if unlikely else ()
