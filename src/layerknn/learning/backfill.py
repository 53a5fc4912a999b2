"""Reviewed inputs that this run's model has not seen: an earlier model's, or a report's."""

from collections.abc import Mapping
from dataclasses import dataclass

from layerknn.core.observation import Observation
from layerknn.data.originals import Original
from layerknn.journal import database, payloads
from layerknn.journal.journal import Journal
from layerknn.learning.examples import are_stored

# Marks an input that the model has seen, and that is among its training data already.
_TRAINED = "+trained"


@dataclass(frozen=True)
class Unseen:
    """`only` says that no other item in the journal has this id."""

    number: int
    id: int | str
    only: bool
    digest: bytes | None
    text: str | None


def unseen(journal: Journal) -> list[Unseen]:
    """Oldest first. Not among them are those whose vectors were dropped to save space."""
    with journal.database.reading() as connection:
        found = connection.execute(
            "SELECT number, id, verdict, model, digest, CASE WHEN NOT is_file THEN source END "
            "FROM items LEFT JOIN observations USING (number) LEFT JOIN samples USING (number) "
            "WHERE label IS NOT NULL AND coalesce(model, '') NOT IN (?, ?) ORDER BY number",
            (journal.model, journal.model + _TRAINED),
        ).fetchall()
        if not found:
            return []
        query = "SELECT id FROM items GROUP BY id HAVING count(*) > 1"
        shared = {row[0] for row in connection.execute(query)}
        detectors = journal.translation(connection).verdicts(row[2] for row in found)["detector"]
        query = "SELECT number FROM detectors WHERE model = ?"
        own = {row[0] for row in connection.execute(query, [journal.model])}
        dropped = database.setting(connection, "dropped")
    return [
        Unseen(number, name, name not in shared, digest, text)
        for (number, name, _, model, digest, text), detector in zip(found, detectors, strict=True)
        if not (dropped and model is None and detector in own)
    ]


def renew(
    journal: Journal, rows: Mapping[int, int], seen: Observation, samples: Mapping[int, Original]
) -> None:
    """Keeps this model's view of some items, and has the next `learn` read their answers.

    `rows` gives each item's position in `seen`, and `samples` the input at a position.
    """
    blobs, trained = payloads.observed(seen, list(rows.values())), are_stored(seen.table).tolist()
    with journal.database.writing() as connection:
        change = database.count_on(connection, "last_change", 1)
        for (number, row), observed in zip(rows.items(), blobs, strict=True):
            query = "UPDATE items SET changed = ? WHERE number = ?"
            if connection.execute(query, (change, number)).rowcount:
                model = journal.model + _TRAINED * trained[row]
                payloads.keep_observed(connection, number, model, observed)
                if samples:
                    payloads.keep_sample(connection, number, samples[row])
