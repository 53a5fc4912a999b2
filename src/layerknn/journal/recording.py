"""Records verdicts, queues the doubtful inputs and the spot checks, and warns of what is lost."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from layerknn.core.errors import Error, warn
from layerknn.core.observation import Observation
from layerknn.data.previews import Original
from layerknn.detector.assessment import Assessment
from layerknn.detector.detector import Detector
from layerknn.detector.drift import DriftSignals
from layerknn.journal import database, payloads, schema
from layerknn.journal.database import Locked
from layerknn.journal.journal import Journal

SPOT_CHECK = 0.02
# While nothing is accepted, people see every input anyway, so further spot checks cost nothing.
WAITING_SPOT_CHECK = 0.5


def draw(
    detector: Detector,
    result: Assessment,
    spot_check: float = SPOT_CHECK,
    random: np.random.Generator | None = None,
) -> np.ndarray:
    """The verdicts on these inputs as the journal keeps them, with the spot checks drawn."""
    verdicts = np.zeros(len(result), schema.VERDICT)
    copied = "prediction", "second_opinion", "confidence", "error_probability", "ood_p_value"
    for name in (*copied, "ood_score", "answer"):
        verdicts[name] = getattr(result, name)
    verdicts["answer_error"] = result.answer_error_probability
    verdicts["accepted"] = ~result.needs_review
    budget = result._background.budget
    waiting = detector._policy.asked.budgeted and (budget is None or budget.threshold is None)
    rate = max(spot_check, WAITING_SPOT_CHECK) if spot_check and waiting else spot_check
    verdicts["spot_rate"] = rate
    verdicts["spot_check"] = (random or np.random.default_rng()).random(len(result)) < rate
    return verdicts


def queued(verdicts: np.ndarray) -> list[int]:
    """The positions of those inputs that go to a person."""
    return np.flatnonzero(verdicts["spot_check"] | ~verdicts["accepted"]).tolist()


def record(
    journal: Journal,
    detector: Detector,
    observation: Observation,
    result: Assessment,
    verdicts: np.ndarray,
    samples: Sequence[Original] = (),
    *,
    call: int | None = None,
    patience: float = database.PATIENCE_SECONDS,
    now: float | None = None,
    random: np.random.Generator | None = None,
) -> np.ndarray:
    """Records all of these inputs or none, and returns their record numbers.

    Args:
        observation: Has the vectors of every layer.
        verdicts: As `draw` gives them.
        samples: The inputs that are `queued`, if the journal keeps them.
        call: For a later block of one call, the number of the call's first record.
        patience: The seconds to wait for another writer.
        now, random: A clock and a generator, for simulations.
    """
    if not len(observation):
        return np.empty(0, np.int64)
    random, verdicts = random or np.random.default_rng(), verdicts.copy()
    ids = list(map(payloads.plain_id, observation.ids.tolist()))
    signals = DriftSignals.of_result(result)
    distances = [row.tobytes() for row in signals.distances.astype("<f4")]
    nearby = [row.tobytes() for row in signals.nearby.astype("<i4")]
    rows, observed, probabilities = queued(verdicts), [], np.empty((0, 1))
    if rows:
        observed = payloads.observed(observation, rows, journal.encoded)
        probabilities = (result if len(rows) == len(observation) else result[rows]).probabilities
    size = sum(len(blob) for blobs in observed for blob in blobs)
    size += sum(len(x.preview) + len(x.source or "") + len(x.thumbnail or b"") for x in samples)
    size += len(observation) * (verdicts.itemsize + len(distances[0]) + len(nearby[0]))
    key = detector._digest  # Working it out takes a moment, so it is done before the lock.

    with journal.database.writing(durable=False, patience=patience) as connection:
        translation = journal.translation(connection, writing=True)
        for name in schema.CLASS_FIELDS if translation.to_journal is not None else ():
            verdicts[name] = translation.inward(verdicts[name])
        first = database.count_on(connection, "last_record", len(observation))
        journal.make_room(connection, size, first + len(observation) - 1)
        verdicts["number"] = numbers = np.arange(first, first + len(observation))
        verdicts["call"] = call = call or first
        verdicts["time"] = now = time.time() if now is None else now
        verdicts["detector"] = enrolled = journal.enrolled(connection, detector, key, now, first)
        blobs = verdicts.view(f"V{verdicts.itemsize}").tolist()
        columns = zip(ids, blobs, distances, nearby, strict=True)
        connection.executemany(
            "INSERT INTO records (number, time, detector, id, verdict, distances, nearby) "
            "VALUES (?, ?, ?, ?, ?, ?, ?)",
            ((number, now, enrolled, *cells) for number, cells in enumerate(columns, first)),
        )
        suggestions = payloads.suggestions(probabilities, translation) if rows else []
        for place, row in enumerate(rows):
            spot, turn = bool(verdicts["spot_check"][row]), call + random.random()
            connection.execute(
                "INSERT INTO items (number, id, verdict, suggestions, spot_check, turn) "
                "VALUES (?, ?, ?, ?, ?, ?)",
                (first + row, ids[row], blobs[row], suggestions[place], spot, turn),
            )
            payloads.keep_observed(connection, first + row, journal.model, observed[place])
            if samples:
                payloads.keep_sample(connection, first + row, samples[place])
    return numbers


PATIENCE_SECONDS = 3.0
# Once the journal was found locked, predictions hardly wait for it until it is free again.
SHORT_PATIENCE_SECONDS = 0.02
# After so many warnings a server gives one a minute, which counts all that was lost.
PROMPT_WARNINGS = 100
WARNING_SECONDS = 60.0
# `status` dates a change, and the queue goes, call by call. So an endless stream is many calls.
CALL_SECONDS = 600.0


class Recorder:
    """Attributes `recorded` and `lost` count the inputs of this call.

    It is a context, at whose end it warns of what was lost. `endless` says that the inputs may be
    a live feed, and not a file that is perhaps sorted.
    """

    def __init__(self, journal: Journal, detector: Detector, endless: bool = False) -> None:
        self.recorded = self.lost = self._told = 0
        self._journal, self._detector, self._endless = journal, detector, endless
        self._call: int | None = None
        self._cause: object = ""
        self._began = self._call_began = time.monotonic()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.finish()

    def add(
        self,
        observation: Observation,
        result: Assessment,
        verdicts: np.ndarray,
        originals: Sequence[Original],
    ) -> None:
        """Records one block, within an `attempt`."""
        if self._endless and time.monotonic() - self._call_began > CALL_SECONDS:
            self._call, self._call_began = None, time.monotonic()
        patience = SHORT_PATIENCE_SECONDS if self._journal.losses.locked else PATIENCE_SECONDS
        block = observation, result, verdicts, originals
        numbers = record(self._journal, self._detector, *block, call=self._call, patience=patience)
        self.recorded += len(numbers)
        self._call = self._call or (int(numbers[0]) if len(numbers) else None)
        self._journal.losses.locked = False

    @contextmanager
    def attempt(self, count: int) -> Iterator[None]:
        """Counts so many inputs as lost if the block raises."""
        losses = self._journal.losses
        try:
            yield
        except Exception as error:  # Whatever it is, the prediction has to get through.
            self._cause = error if isinstance(error, Error) else f"{error!r}."
            self.lost += count
            losses.inputs += count
            losses.locked = isinstance(error, Locked)
            # A stream may never finish.
            if time.monotonic() - max(self._began, losses.warned) > WARNING_SECONDS:
                self.finish()

    def finish(self) -> None:
        """Warns of what was lost."""
        losses, now = self._journal.losses, time.monotonic()
        due = losses.warnings < PROMPT_WARNINGS or now - losses.warned > WARNING_SECONDS
        if self.lost > self._told and due:
            self._told, losses.warned = self.lost, now
            losses.warnings += 1
            in_all = f" ({losses.inputs:,} in all so far)" if losses.inputs > self.lost else ""
            warn(
                f"{self.lost:,} of {self.lost + self.recorded:,} inputs were not recorded{in_all}, "
                "so none of them is in the queue. ",
                self._cause,
            )
