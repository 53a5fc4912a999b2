"""Makes the detector for rows that have changed, from what the run and the journal have kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import muted, warn
from layerknn.core.neighbours import NeighborTable
from layerknn.core.observation import Observation, concatenate
from layerknn.core.outputs import Outputs
from layerknn.core.wording import counted
from layerknn.detector.admission import Admission
from layerknn.detector.calibration import CalibrationData
from layerknn.detector.detector import Detector, fitting_size
from layerknn.detector.guarantees import Guarantees
from layerknn.journal.journal import Journal, Records
from layerknn.journal.payloads import are_stored
from layerknn.learning import heldout
from layerknn.learning.cursor import LearnCursor, blocks, made
from layerknn.learning.heldout import HeldOut
from layerknn.learning.window import Window, accepts_nothing
from layerknn.repository import Repository
from layerknn.search.options import SearchOptions
from layerknn.status.history import Period

MOST_LEARNT = 4_000
# Without held-out data, fewer reviews than this would make a worse detector than the present one.
LEAST_TO_REFIT = 500
# So many random inputs since a drift can stand for the usual ones without the held-out data.
LEAST_USUAL = 100
LEAST_REFERENCE = 30
RESTARTED = (
    "The inputs have drifted or the errors have risen, so only labels since then can prove the "
    "guarantee."
)


@dataclass(frozen=True)
class Examples:
    """Turns kept vectors and outputs into observations, which takes no model.

    Attributes:
        evidence: Whether the tables carry the further evidence.
    """

    repository: Repository
    journal: Journal
    cursor: LearnCursor
    k: int
    output_kind: str
    evidence: bool
    search: SearchOptions

    @classmethod
    def like(
        cls,
        detector: Detector,
        repository: Repository,
        journal: Journal,
        cursor: LearnCursor,
        search: SearchOptions,
    ) -> Self:
        """Searches as `detector` was calibrated, unless `search` says otherwise."""
        search = {"approximate": detector._scorer.origin.approximate, **search}
        evidence = detector._scorer.model.needs_evidence
        return cls(repository, journal, cursor, detector.k, detector.output_kind, evidence, search)

    def held_out(self, kept: HeldOut) -> list[Observation]:
        if not kept:
            return []
        arrays = kept.arrays
        if "ids" in arrays:
            present = np.isin(arrays["ids"], self.repository.ids)
            arrays = {name: array[present] for name, array in arrays.items()}
            return [self._left_out(arrays["ids"], arrays)] if present.any() else []
        vectors = {
            layer: arrays[f"layer{place}"] for place, layer in enumerate(self.repository._widths)
        }
        table = self.repository._search(vectors, self.k, self.search, self.evidence)
        return self._apart_from_copies(self._joined(table, arrays, arrays["labels"]))

    def learnt(self, most: int, without: np.ndarray) -> list[Observation]:
        """The latest records that are rows, each left out of its own search."""
        numbers = np.setdiff1d(self.cursor.numbers(self.repository.ids), without)[-most:]
        found, arrays = self.journal.outputs(numbers.tolist())
        ids = self.cursor.row_ids(found.tolist(), self.repository.ids)
        return [self._left_out(ids, arrays)] if len(ids) else []

    def spot_checks(self, chosen: Records) -> list[Observation]:
        """With the record numbers as ids. An unanswered one has the label `UNKNOWN`."""
        truth = np.where(chosen.answered, chosen.labels, UNKNOWN)
        labels = dict(zip(chosen["number"].tolist(), truth.tolist(), strict=True))
        parts = []
        for block in blocks(labels, self.repository):
            numbers, vectors = self.journal.vectors(block)
            _, outputs = self.journal.outputs(block)
            if len(numbers):
                table = self.repository._search(vectors, self.k, self.search, self.evidence)
                observation = self._joined(table, outputs, np.array([labels[x] for x in numbers]))
                parts += self._apart_from_copies(replace(observation, ids=numbers))
        return parts

    def _apart_from_copies(self, observation: Observation) -> list[Observation]:
        """An input may also have become a row, which it must not see."""
        nearest = observation.table.ids[:, 0, 0]
        twice = are_stored(observation.table) & self.cursor.owns(nearest)
        if not twice.any():
            return [observation]
        positions = self.repository._positions(nearest[twice])
        table = self.repository._leave_one_out(self.k, positions, self.search, self.evidence)
        return [replace(observation[twice], table=table)] + (
            [] if twice.all() else [observation[~twice]]
        )

    def _left_out(self, ids: np.ndarray, arrays: Mapping[str, np.ndarray]) -> Observation:
        positions = self.repository._positions(ids)
        table = self.repository._leave_one_out(self.k, positions, self.search, self.evidence)
        return self._joined(table, arrays, self.repository.labels[positions])

    def _joined(
        self, table: NeighborTable, arrays: Mapping[str, np.ndarray], labels: np.ndarray
    ) -> Observation:
        outputs = Outputs(arrays["outputs"], self.output_kind).in_classes(table._classes)
        return Observation(table, outputs, np.arange(len(table)), labels, views=arrays.get("views"))


@dataclass(frozen=True)
class Refit:
    """Which labelled inputs will fit the next detector, and which calibrate it.

    Attributes:
        cursor: The run's, once that detector is in place.
        lacking: How many more answered spot checks would make a proof by them alone likely.
        stand_ins: How many held-out samples calibrate in their place. After a drift none can.
    """

    old: Detector
    journal: Journal
    cursor: LearnCursor
    window: Window
    kept: HeldOut
    lacking: int
    stand_ins: int

    @classmethod
    def planned(
        cls,
        repository: Repository,
        journal: Journal,
        old: Detector,
        now: LearnCursor,
        period: Period,
        changed_at: int | None,
    ) -> Self:
        """`changed_at` is the first record after a drift or a broken budget."""
        kept, needed = heldout.load(repository), _spot_checks_needed(old)
        now = replace(now, since=period.first)
        if not made(repository, old):
            now = replace(now, outdated=kept.detector != old._digest)
        elif now.outdated and now.compared < LEAST_REFERENCE:
            changed_at = None  # That is still the last drift, and its spot checks have to add up.
        if changed_at is not None:
            now = replace(now, since=max(now.since, changed_at), outdated=True)
        window = Window.of(journal, now, now.outdated or not kept, needed)
        have, stand_ins = int(window.calibrating.answered.sum()), 0
        if have < needed and not now.outdated:
            stand_ins = max(len(kept) - fitting_size(len(kept)) - have, 0)
        start = int(window.calibrating["call"].min()) if len(window.calibrating) else now.start
        now = replace(now, start=start, compared=len(window.calibrating) + len(window.usual))
        return cls(old, journal, now, window, kept, max(needed - have, 0), stand_ins)

    @property
    def risky(self) -> bool:
        """Whether the proof may well fail for want of answers, whatever the given ones say."""
        skipped = self.window.calibrating.passed_over
        limit = self.old._policy.asked.max_risk or 0.05
        return self.lacking > 0 or skipped.sum() > limit * len(skipped)

    @property
    def passed_over(self) -> int:
        return int(self.window.calibrating.passed_over.sum())

    def carried_out(self, repository: Repository, search: SearchOptions) -> tuple[Detector, int]:
        """The detector for these rows, and how many inputs it was fitted on, or 0 if it was not."""
        examples = Examples.like(self.old, repository, self.journal, self.cursor, search)
        window, outdated = self.window, self.cursor.outdated
        held_out = examples.held_out(self.kept[self.stand_ins :])
        recent = examples.spot_checks(window.usual)
        usual = recent + held_out
        spots = np.append(window.usual["number"], window.earlier["number"])
        others = examples.learnt(MOST_LEARNT, spots) + examples.spot_checks(window.earlier)
        if outdated and sum(map(len, recent)) >= LEAST_USUAL:
            usual, others = recent, others + held_out
        detector, observation, count = self.old, together(usual + others), sum(map(len, usual))
        fitted = 0
        if observation and (
            held_out or (len(observation) >= LEAST_TO_REFIT and count >= LEAST_USUAL)
        ):
            fitted = len(observation)
            detector = Detector._fit(observation, detector.method, np.arange(fitted) < count)
        # A large reference finds small drift, and one day's spot checks hardly move it.
        return self._calibrated(detector, examples, recent if outdated else usual), fitted

    def warn_if_waiting(self, detector: Detector, restarted: bool = False) -> None:
        have = len(self.window.calibrating)
        if missing := detector._policy.missing:
            warn(
                f"The guarantee is waiting for {more_spot_checks(missing, have)}.",
                f" {RESTARTED}" * restarted,
                self.open_ones(),
                " Until then, nothing is accepted, and at least half of the recorded inputs "
                "become spot checks."
                if accepts_nothing(detector)
                else "",
                " Record and review more inputs, and learn again.",
            )
        elif self.stand_ins:
            warn(
                "The guarantee stands, but it still rests on the held-out data, and holds while "
                "inputs are like those. Proving it by spot checks alone takes "
                f"{more_spot_checks(self.lacking, have)}.",
                self.open_ones(),
            )

    def open_ones(self) -> str:
        """Sentences about the spot checks that have no answer."""
        skipped, waiting, text = self.passed_over, self.window.waiting, ""
        if skipped:
            text += (
                f" Of those, {skipped:,} were skipped or left behind in the queue, and count as "
                "errors until they are answered."
            )
        return text + (f" The queue has {waiting:,} to answer." if waiting else "")

    def _calibrated(
        self, detector: Detector, examples: Examples, alike: Sequence[Observation]
    ) -> Detector:
        """What calibrates, and the other random inputs `alike`, become the reference for drift."""
        asked, spots = self.old._policy.asked, self.window.calibrating
        approximate = bool(examples.search.get("approximate"))
        origin = replace(examples.repository._origin, approximate=approximate)
        if detector._scorer.origin != origin:
            # A reference of distances belongs to the rows that it was measured in.
            detector = detector._with(origin=origin, drift=None, curve=None)
        # Only spot checks have positive ids, which are their record numbers.
        stand_ins = [replace(x, ids=-x.ids) for x in examples.held_out(self.kept[: self.stand_ins])]
        parts = examples.spot_checks(spots) + stand_ins
        proving, random = together(parts), together([*parts, *alike])
        if random and len(random) >= LEAST_USUAL:
            detector = detector._with(ood=detector._scorer.ood.referred_to(random))
        if proving and asked:
            proving = _admitted(proving)
        if proving and asked:
            passed_over = np.isin(proving.ids, spots["number"][spots.passed_over])
            with muted():
                detector = detector._calibrated(proving, asked, passed_over)
            if detector._policy.budget and accepts_nothing(detector):
                # The estimate is for this detector, and the next will have learnt from more.
                missing = min(
                    detector._policy.budget.missing, max(len(proving), detector._needed(asked))
                )
                detector = detector._with(budget=replace(detector._policy.budget, missing=missing))
        else:
            detector = detector._waiting(asked)
        if not random or len(random) < LEAST_REFERENCE:
            return detector
        (sample,) = CalibrationData.of(detector._rated(random), [Guarantees()])
        return detector._with(drift=sample.drift(random.table, detector._scorer.ood))


def _admitted(proving: Observation) -> Observation | None:
    """Training data or one batch may have been recorded again. `learn` then waits for more."""
    admission = Admission.of(proving)
    if obstacle := admission.obstacle(admission.counted):
        warn(f"The spot checks cannot prove the guarantee. {obstacle}")
        return None
    admission.require(admission.counted)
    return proving[admission.counted]


def more_spot_checks(missing: int, have: int = 0) -> str:
    after = f", after the {counted(have, 'recent one')}" if have else ""
    return f"about {counted(missing, 'more spot check')}{after}"


def _spot_checks_needed(detector: Detector) -> int:
    """Twice what makes a proof likely, since failing costs a day's verdicts.

    It is never more than the samples that gave the present proof.
    """
    if not detector._policy.asked:
        return 0
    likely = 2 * detector._needed(detector._policy.asked)
    return (
        likely
        if accepts_nothing(detector)
        else min(likely, detector._policy.calibrated_samples or likely)
    )


def together(parts: Sequence[Observation]) -> Observation | None:
    return concatenate(parts) if parts else None
