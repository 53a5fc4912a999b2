"""Reviewed inputs that cannot be learnt from until the run's model is shown them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from layerknn.core.observation import Observation
from layerknn.data.previews import Original
from layerknn.journal import database, identities, payloads
from layerknn.journal.database import LISTED, listed
from layerknn.journal.journal import Journal
from layerknn.journal.queue import LATE_AUTHOR
from layerknn.journal.schema import NEVER_QUEUED
from layerknn.journal.sheets import gist


@dataclass(frozen=True)
class Unseen:
    """A reviewed input of which the journal has no vectors of this model.

    Attributes:
        only: Whether no other item has its id.
        positional: Whether that id is known to be a mere position.
        late: For an input that was never queued and has a late label, the change that gave it.
    """

    number: int
    id: int | str
    only: bool
    positional: bool
    digest: bytes | None
    text: str | None
    late: int | None


def read_unseen(journal: Journal, stored: Iterable[int]) -> list[Unseen]:
    """The reviewed inputs of an earlier model or of a report, or whose vectors made room.

    Those that are `stored` as rows need no vectors any more, and those that could not be
    judged would only fail again.
    """
    with journal.database.reading() as connection:
        found = connection.execute(
            "SELECT number, digest, CASE WHEN is_file = 0 THEN source END, "
            f"CASE WHEN late = {NEVER_QUEUED} AND EXISTS (SELECT 1 FROM answers "
            "WHERE answers.number = items.number AND reviewer = ?) THEN changed END "
            "FROM items LEFT JOIN observations USING (number) LEFT JOIN samples USING (number) "
            "WHERE label IS NOT NULL AND coalesce(model, '') NOT IN (?, ?) "
            f"AND problem = '' AND number NOT IN {LISTED} ORDER BY number",
            (LATE_AUTHOR, journal.model, journal.model + payloads.TRAINED, listed(stored)),
        ).fetchall()
        if not found:
            return []
        query = "SELECT id FROM items GROUP BY id HAVING count(*) > 1"
        shared = {row[0] for row in connection.execute(query)}
        known = identities.by_number(connection, (row[0] for row in found))
    return [
        Unseen(x.number, x.id, x.id not in shared, x.own is False, *row[1:])
        for x, row in zip(known, found, strict=True)
    ]


class Recogniser:
    """Finds an input's items by its content, or else by an id of its own that only one has."""

    def __init__(self, items: Sequence[Unseen]) -> None:
        self._left = {item.number for item in items}
        self._by_digest: dict[bytes | None, list[int]] = defaultdict(list)
        self._by_id = {str(item.id): item for item in items if item.only}
        for item in items:
            self._by_digest[item.digest].append(item.number)

    def take(self, sample: Original, name: object, named: bool) -> list[int]:
        """Unless it is `named`, `name` is only the input's position, which proves nothing."""
        numbers = self._by_digest.get(sample.digest, []) if sample.digest else []
        if not numbers and (item := self._by_id.get(str(name))):
            if item.text and sample.source and not sample.is_file:
                numbers = [item.number] * (gist(item.text) == gist(sample.source))
            elif named and not item.positional:
                numbers = [item.number]
        numbers = [number for number in numbers if number in self._left]
        self._left.difference_update(numbers)
        return numbers


def renew(
    journal: Journal,
    rows: Mapping[int, int],
    observation: Observation,
    originals: Mapping[int, Original],
) -> None:
    """Keeps this model's view of some items, and has the next `learn` read their answers.

    `rows` gives each item's position in `observation`, and `originals` the input there.
    """
    trained = payloads.are_stored(observation.table).tolist()
    with journal.database.writing() as connection:
        translation, encoded = journal.translation(connection, True), journal.encoded
        if (texts := observation.texts) is not None:
            rows = {x: row for x, row in rows.items() if translation.fits(x, texts[row])}
        if not rows:
            return
        blobs = payloads.observed(observation, list(rows.values()), encoded, translation)
        change = database.count_on(connection, "last_change", 1)
        for (number, row), observed in zip(rows.items(), blobs, strict=True):
            query = "UPDATE items SET changed = ? WHERE number = ?"
            if connection.execute(query, (change, number)).rowcount:
                model = journal.model + payloads.TRAINED * trained[row]
                payloads.keep_observed(connection, number, model, observed)
                if originals:
                    payloads.keep_sample(connection, number, originals[row])
