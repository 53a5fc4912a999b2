"""Makes a row and a lesson of every answer and of the held-out data in one commit, and undoes that.

The next detector's weights come from the lessons, of which only a new class's first need a search.
What is usual for an input depends on the rows, and so takes a search for a random sample. That is
repeated only once the rows have grown by a share of their number, so its cost for each answer is
the same in a run of any size.

What an undo needs is written in the same commit: `EDIT_FILE` has the changes of rows that take it
back, and `DETECTOR_COPY` the detector from before.
"""

import json
import shutil
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from layerknn.core import neighbours
from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import Either, Error, warn
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import UNASKED, Observation
from layerknn.core.parts import Part
from layerknn.core.tasks import SINGLE
from layerknn.core.wording import counted
from layerknn.detector import cascade, lessons
from layerknn.detector.detector import Detector
from layerknn.detector.examples import Examples, examples_of
from layerknn.detector.lessons import Lessons
from layerknn.detector.scorer import LEAST_SAMPLES
from layerknn.journal import latest
from layerknn.journal.journal import Journal
from layerknn.learning import heldout
from layerknn.learning.cursor import KEY, Edit, LearnCursor, advance, stored_labels, unseen
from layerknn.learning.heldout import HeldOut
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.store import attachments
from layerknn.store.transaction import Transaction

_RECENT = 1_000
GROWTH = 0.02
MOST_USUAL = 2_000
# Without held-out data, fewer spot checks would describe the inputs worse than `fit` has.
LEAST_USUAL = 200
EDIT_FILE, DETECTOR_COPY = "undo.json", "undo-detector.json"
_ENTRIES = "detector", "measured"


@dataclass(frozen=True)
class LearnResult:
    """What `learn` did. `print` gives it in sentences.

    Attributes:
        changed: Whether the run has changed at all.
        stored, corrected, removed: Answers that became rows, were relabelled, and were taken out.
        held_out: The held-out samples that became rows. The first `learn` after a `fit` adds them.
        fitted_on: The labelled inputs that the detector was fitted on, or 0 if it was not.
        review_share: The share of the usual inputs that will need a person, under a budget.
    """

    changed: bool
    stored: int = 0
    corrected: int = 0
    removed: int = 0
    held_out: int = 0
    fitted_on: int = 0
    review_share: float | None = None

    def __str__(self) -> str:
        if not self.changed:
            return "The run is as it was. No answer is new."
        more = f" and {counted(self.held_out, 'held-out sample')}" * bool(self.held_out)
        lines = [f"Stored {counted(self.stored, 'reviewed input')}{more} beside the training data."]
        if self.corrected or self.removed:
            earlier = counted(self.corrected, "earlier one")
            lines.append(f"Relabelled {earlier} and removed {self.removed:,}.")
        if self.fitted_on:
            lines.append(f"Fitted the detector on {self.fitted_on:,} labelled inputs.")
        if self.review_share is not None:
            lines.append(
                f"About {self.review_share:.0%} of the usual inputs will need review. Spot checks "
                "hold the accepted answers to the budget, so keep recording and reviewing."
            )
        return "\n".join(lines)


def stored_detector(repository: Repository) -> Detector | None:
    """The one in the folder now. Read it under the writers' lock, since another may calibrate."""
    return Detector.load(file) if (file := repository._detector_file) else None


def learn(repository: Repository, journal: Journal, search: SearchOptions) -> LearnResult:
    """Changes the rows and the detector in one commit, or not at all."""
    with repository._transaction() as change, ExitStack() as reading:
        repository._check_current()
        old = stored_detector(repository)
        void = old is not None and old._is_void(repository._origin)
        if void:  # The commit names its journal, which has no lasting name without a file.
            journal.identity()
        reading.enter_context(journal.snapshot())
        journal.check_answers()
        _warn_of_unseen(repository, journal)
        identity, state = journal.identity(create=False), change.metadata.get(KEY, {})
        before = LearnCursor.of(repository, identity)
        edit, last = Edit.due(repository, journal, before)
        cursor = replace(before, change=last, action=before.checked(journal), with_checks=True)
        if not (edit or void):
            if last > journal.learnt():
                reading.close()
                journal.mark_learnt(last)
            return LearnResult(False)
        kept = heldout.load(repository)
        entries: dict[str, object] = {}
        added = kept.store(change, repository) if old else kept.ids[:0]
        edit.apply(change, repository, journal, cursor)
        result = LearnResult(True, len(edit.add), len(edit.relabel), len(edit.remove), len(added))
        if old:
            staged = Repository(change.staged())
            budget, measured = old._policy.budget, state.get("measured") or len(repository)
            stuck = void or (budget is not None and budget.threshold is None)
            # A second model's thresholds hold only for the trust that is put in it now.
            stuck |= old._scorer.reliability is not None
            if again := stuck or abs(len(staged) - measured) >= GROWTH * measured:
                measured = len(staged)
            plan = Refit(old, staged, journal, cursor, search)
            new, count = plan.carried_out(kept if again else None, len(edit))
            change.attach(attachments.DETECTOR, new.save)
            if budget := new._policy.budget:
                _warn_of_no_checks(journal)
                result = replace(result, review_share=budget.review_share)
            result = replace(result, fitted_on=count)
            entries |= {"detector": new._digest, "measured": measured}
        _prepare_undo(change, repository, identity, edit, added)
        cursor.keep(change.metadata, identity)
        advance(change.metadata, **entries)
    repository._prepare()
    journal.mark_learnt(last)
    return result


def _warn_of_no_checks(journal: Journal) -> None:
    recent = latest.verdicts(journal, latest.position(journal)[1], _RECENT)
    if not len(recent):
        warn(
            "The new thresholds are estimates, and with no recorded inputs there are no spot "
            "checks to hold them to the budget. Assess new inputs with ",
            Either("record=True", "--record"),
            ", or calibrate on new labelled data.",
        )
    elif not recent["spot_rate"].any():
        warn(
            "The new thresholds are estimates, and no spot checks are being drawn to hold them to "
            "the budget. Record inputs with ",
            Either('spot_check="auto"', "--spot-check auto"),
            ", or calibrate on new labelled data.",
        )


def _warn_of_unseen(repository: Repository, journal: Journal) -> None:
    # Late labels come for inputs that nobody may have kept, so each is mentioned only once.
    told = journal.learnt()
    if left := [x for x in unseen(repository, journal) if x.late is None or x.late > told]:
        warn(
            f"{counted(len(left), 'reviewed input')} cannot be learnt from yet. The journal lacks "
            "this model's vectors of inputs that an earlier model recorded, that were labelled "
            "outside the queue, or that had to make room. Give them, with the same content or ids "
            "as then, to ",
            Either("learn(inputs)", "learn with --data"),
            ".",
        )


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


@dataclass(frozen=True)
class Removed:
    """How many records went from the journal, and how many inputs from the repository."""

    records: int
    rows: int


def _prepare_undo(
    change: Transaction, repository: Repository, identity: str, edit: Edit, held_out: np.ndarray
) -> None:
    """Writes what an undo needs, once `edit` is applied and before the metadata says so.

    `held_out` are the ids of the rows that the same commit makes of held-out data.
    """
    cursor = LearnCursor.of(repository, identity)
    back = edit.inverse(stored_labels(repository, cursor) if edit.remove or edit.relabel else {})
    content = {
        "journal": identity,
        "before": repository._origin.revision,
        "after": change.staged().manifest.revision,
        **{name: repository._metadata.get(KEY, {}).get(name) for name in _ENTRIES},
        "held_out": held_out.tolist(),
        "progress": asdict(cursor),
        "add": list(back.add.items()),
        "relabel": list(back.relabel.items()),
        "remove": back.remove,
    }
    change.attach(EDIT_FILE, lambda path: path.write_text(json.dumps(content, default=sorted)))
    if file := repository._detector_file:
        # A copy of the file stays readable by whichever release wrote it.
        change.attach(DETECTOR_COPY, lambda path: shutil.copyfile(file, path))
    change.metadata.setdefault(KEY, {})["undo"] = True


def undo(repository: Repository, journal: Journal) -> Removed:
    """Brings back the rows and the detector from before the last `learn`. Answers stay."""
    with repository._transaction() as change, journal.snapshot():
        repository._check_current()
        state = repository._metadata.get(KEY, {})
        if not state.get("undo"):
            raise Error(
                "There is nothing to undo. Only the last learn can be, and not after an erasure."
            )
        path = attachments.current(repository.path, EDIT_FILE)
        try:
            content = json.loads(path.read_bytes())
            cursor = LearnCursor.read(content["progress"])
            edit = Edit(_labels(content["add"]), _labels(content["relabel"]), content["remove"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(f"Cannot undo, since {path} is missing or damaged ({error}).") from error
        digest = found._digest if (found := stored_detector(repository)) else None
        if (content["after"], state.get("detector")) != (repository._origin.revision, digest):
            raise Error(
                "The rows or the detector have changed since the last learn, so it cannot be "
                "undone. Correct the answers with review, and learn again."
            )
        if content["journal"] != journal.identity(create=False):
            raise Error(f"The last learn read another journal than {journal.path}. Give that one.")
        edit.apply(change, repository, journal, cursor)
        if held_out := content.get("held_out", []):
            heldout.load(repository).restore(change, repository)
            examples_of(repository).remove(change, held_out)
        change.restore(content["before"])
        if digest:
            copy = attachments.current(repository.path, DETECTOR_COPY)
            Detector.load(copy)
            change.attach(attachments.DETECTOR, lambda path: shutil.copyfile(copy, path))
        cursor.keep(change.metadata, content["journal"])
        advance(change.metadata, **{x: content.get(x) for x in _ENTRIES}, undo=False)
    repository._prepare()
    journal.mark_learnt(cursor.change)
    return Removed(0, len(edit.remove) + len(held_out))


def _labels(pairs: list[list[Any]]) -> dict[int, Any]:
    """Each record's label, from JSON, in which a set of parts is a list."""
    return {x: frozenset(map(Part._make, y)) if isinstance(y, list) else y for x, y in pairs}
