"""Makes the detector for rows that have changed, from what the run and the journal have kept.

Its weights come from the lessons, of which only a new class's first need a search. What is usual
for an input depends on the rows, and so takes a search for a random sample. That is repeated only
once the rows have grown by a share of their number, so its cost for each answer is the same in a
run of any size.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layerknn.core import neighbours
from layerknn.core.classes import UNKNOWN
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import UNASKED, Observation
from layerknn.core.tasks import SINGLE
from layerknn.detector import cascade, lessons
from layerknn.detector.detector import Detector
from layerknn.detector.examples import examples_of
from layerknn.detector.lessons import Lessons
from layerknn.detector.scorer import LEAST_SAMPLES
from layerknn.detector.single import Examples
from layerknn.journal import latest
from layerknn.journal.journal import Journal
from layerknn.learning.cursor import LearnCursor
from layerknn.learning.heldout import HeldOut
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions

GROWTH = 0.02
MOST_USUAL = 2_000
# Without held-out data, fewer spot checks would describe the inputs worse than `fit` has.
LEAST_USUAL = 200


@dataclass(frozen=True)
class Refit:
    """A detector, and the rows as they will be. `cursor` tells which of them are the journal's."""

    old: Detector
    repository: Repository
    journal: Journal
    cursor: LearnCursor
    search: SearchOptions

    def carried_out(self, kept: HeldOut | None, news: int) -> tuple[Detector, int]:
        """The next detector, and from how many lessons it has learnt, of which `news` are new.

        With `kept`, the usual inputs are searched again.
        """
        served, answered = self._lessons(), news
        taught, usual = served, None
        if kept is not None:
            usual, held = self._usual(kept)
            if usual and held:
                older = np.full(held, len(served) if served else 0)
                first = Lessons(usual[:held], np.ones(held), older)
                taught, news = first + served if served else first, news + held
        origin = replace(self.repository._origin, approximate=bool(self.search["approximate"]))
        scorer, count = replace(self.old._scorer, origin=origin), len(taught) if taught else 0
        if taught:
            scorer = taught.taught(scorer, news, usual)
        return Detector(*cascade.revised(scorer, self.old._policy, usual, served, answered)), count

    def _lessons(self) -> Lessons | None:
        """The latest answers."""
        answers = latest.answers(self.journal, lessons.MOST, disputed=False)
        # Other labels of accepted answers may be complaints, and so no fair sample.
        answers = answers[answers["spot_check"] | ~answers["accepted"]]
        like = self._examples.table_like(self.old.k, self.old._needs_evidence)
        numbers, table = latest.served(self.journal, answers["number"].tolist(), like)
        if not numbers:
            return None
        answers = answers[np.isin(answers["number"], numbers)]
        if self._examples.classes.task == SINGLE:
            table = self._with_new_classes(table, numbers)
        arrays = self.journal.outputs(numbers)[1]
        parts = self.journal.parts(numbers, without=("contexts", "ids"))
        observation = self.old._scorer.observe(table, arrays["outputs"], parts=parts)
        observation = replace(observation, views=arrays.get("views"))
        observation = observation[np.searchsorted(numbers, answers["number"])]
        chances = np.where(answers["accepted"], answers["spot_rate"], 1).astype(float)
        names = latest.segment_names(self.journal)
        own = np.array([names[x] for x in answers["segment"].tolist()], object)
        observation = replace(
            observation, labels=answers.legend.labels(answers.labels), segments=own
        )
        if answers["asked"].any():
            replies = np.where(answers["asked"], answers["reply"], UNASKED).astype(int)
            observation = replace(observation, replies=replies)
        return Lessons(observation, chances, np.arange(len(answers))[::-1])

    def _with_new_classes(self, served: NeighborTable, numbers: list[int]) -> NeighborTable:
        """The table of these records, with a new search for those that came before their class.

        Such an input had no row of its class to find. It would teach that the class needs no
        evidence, and now that there is some, the class would take the inputs of others too.
        """
        stored, rows = self.cursor.located(self.repository.ids)
        labels = self.repository.labels
        older = np.append(np.unique(np.delete(labels, rows)), UNKNOWN)
        new = np.isin(stored, numbers) & ~np.isin(labels[rows], older)
        rows, places = rows[new], np.searchsorted(numbers, stored[new])
        early = (served.labels[places] != labels[rows, None, None]).all(axis=(1, 2))
        if not early.any():
            return served
        evidence, order = self.old._needs_evidence, np.arange(len(served))
        again = self.repository._leave_one_out(self.old.k, rows[early], self.search, evidence)
        order[places[early]] = len(served) + np.arange(len(again))
        return neighbours.concatenate([served, replace(again, ids=served.ids[: len(again)])])[order]

    def _usual(self, kept: HeldOut) -> tuple[Observation | None, int]:
        """A random sample of inputs, each left out of its own search, and how many are held out.

        Those come first. As spot checks add up, they take the place of the held-out ones.
        """
        examples, checks = self._examples, self.journal.spot_checks()
        checks, stored = checks[checks.answered], self.cursor.numbers(examples.ids)
        numbers = checks["number"][lessons.evenly(checks["spot_rate"], checks["number"])]
        numbers = numbers[np.isin(numbers, stored)][-MOST_USUAL:]
        # A surplus of unfamiliar inputs is one no longer, as far as it has been learnt.
        answers = latest.answers(self.journal, lessons.MOST, disputed=False)
        met = np.intersect1d(answers["number"][answers["surplus"] > 0.5], stored)
        room = min(len(numbers) + len(kept), MOST_USUAL) // 2
        numbers = np.union1d(numbers, met[::-1][:room])
        numbers, checked = self.journal.outputs(numbers.tolist())
        held = np.flatnonzero(np.isin(kept.ids, examples.ids))
        held = held[: max(MOST_USUAL - len(numbers), 0)]
        ids = [*kept.ids[held].tolist(), *self.cursor.row_ids(numbers, examples.ids).tolist()]
        if len(ids) < (LEAST_SAMPLES if len(held) else LEAST_USUAL):
            return None, 0
        parts = [{x: y[held] for x, y in kept.arrays.items() if x in ("outputs", "views")}, checked]
        parts = [part for part in parts if len(part.get("outputs", ()))]
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        how = self.old.k, self.search, self.old._needs_evidence, self.old._scorer.observe
        usual = examples.left_out(ids, arrays["outputs"], *how)
        return replace(usual, views=arrays.get("views"), segments=usual.segment_names), len(held)

    @cached_property
    def _examples(self) -> Examples:
        return examples_of(self.repository)
