"""The journal's stored format: its tables, as the steps that made them.

A released step never changes. A new format is one more entry of `MIGRATIONS`.

An SQLite journal is in write-ahead-log mode, has "lknn" as its `application_id` and the format as
its `user_version`, and needs the JSON functions that SQLite has built in from 3.38. On PostgreSQL
the tables are the same, but ids and settings are `jsonb`, and the table `layerknn` has the `format`
and the rows' `bytes`.

Times are seconds since 1970, and numbers in blobs are little-endian. `number` is the record number,
which counts from 1 and is never used twice. An `id` is an integer or a text. A class is an index
into the setting `classes`, or the run's own index if its classes have no names, and −2 is
`UNKNOWN`. With tags or entities, every label is a `code` of the table `codebook`.

Settings:
    identity: 32 random hexadecimal digits that name this journal.
    classes: The names in the order in which they were met, in JSON. The second class of one name
        has a tab and 2 after it, and so on.
    renames: Each rename of classes, with the names before it.
    task: "multilabel" or "entities". It is absent for single labels.
    limit: In bytes, or null for the default.
    last_record, last_change, last_guidance: Count records, and changes of answers and guidance.
    learnt, dropped: The last change that `learn` has read, and the last whose vectors were dropped.
    last_of_format_1: The last record of format 1. Up to there, `named` has no rows, and sketches
        may be of another layer, so they are compared only with each other.
    least_chance: The smallest chance of a spot check above 0 since format 1.
    erasing: The change of an erasure whose bytes may still be in the file, or 0.
    moved: The address of the copy that has taken this journal's place, if one has.
    announced_change, announced_item: The last change and the last item that have a webhook.
    announced_alerts: How often an alert has begun or ended.
    scheduled_learn: When the last turn of `--learn-every` began.
"""

import json
import re
import secrets
import unicodedata
from collections.abc import Callable

import numpy as np

from layerknn.core.errors import Error
from layerknn.journal.database import MIXED_TYPE, Connection, put, setting

DEFAULT_LIMIT = 2 * 10**9
# The label of what nobody has answered.
NO_LABEL = -1
# A search of the answers reads all of `answers.words`, so a long text is found only by its start.
SEARCHED_CHARACTERS = 2_000

# One blob a record, since Python reads a million blobs several times as fast as a dozen columns.
VERDICT = np.dtype(
    [
        ("number", "<i8"),
        # The number of the first record of the same `assess`.
        ("call", "<i8"),
        ("time", "<f8"),
        # 0 for an answer about an input that was never recorded.
        ("detector", "<i4"),
        ("prediction", "<i4"),
        ("second_opinion", "<i4"),
        ("answer", "<i4"),
        ("confidence", "<f4"),
        ("error_probability", "<f4"),
        ("answer_error", "<f4"),
        ("ood_score", "<f4"),
        ("ood_p_value", "<f4"),
        # The chance that it had of becoming a spot check.
        ("spot_rate", "<f4"),
        ("accepted", "?"),
        ("spot_check", "?"),
        # Format 1 ends here, and its verdicts get zeros.
        # The probabilities that `assess` steered by: of an error, and of belonging to a surplus.
        ("risk", "<f4"),
        ("surplus", "<f4"),
        ("segment", "<i4"),
        ("stance", "<u4"),
        # Whether a second model was asked, and if so the class that it named, or `NO_REPLY`.
        ("asked", "?"),
        ("reply", "<i4"),
        # If so, also what three fields were before its reply. Drift is read from those. Where
        # labels have parts, the first always has the input's leading class.
        ("unaided_prediction", "<i4"),
        ("unaided_error_probability", "<f4"),
        ("unaided_answer_error", "<f4"),
    ]
)
_FIRST_VERDICT_BYTES = 66
# How an account stood when the input was judged. `stance` has two bits for each account.
USUAL, INDEBTED, PAUSED = range(3)
# The values of `items.late`: whether a label came by itself, and then whether its input was queued.
IN_TURN, CLOSED_LATE, NEVER_QUEUED = range(3)
LABEL_FIELDS = ("prediction", "second_opinion", "answer")
CLASS_FIELDS = ("reply", "unaided_prediction")
AIDED_FIELDS = ("prediction", "error_probability", "answer_error")

_FIRST_TABLES = (
    f"CREATE TABLE settings (name TEXT PRIMARY KEY, value {MIXED_TYPE}) WITHOUT ROWID",
    # `key` is its digest, `model` that of the model and its layers, and `first` its first record.
    # `layers` and the `drift` reference are JSON. Only format 1 filled `max_risk` and the level.
    """CREATE TABLE detectors (
        number INTEGER PRIMARY KEY, key TEXT UNIQUE NOT NULL, time REAL NOT NULL,
        model TEXT NOT NULL, layers TEXT NOT NULL, max_risk REAL, confidence_level REAL,
        drift TEXT NOT NULL, first INTEGER NOT NULL)""",
    # `distances` has the mean distance to the three nearest rows in each layer, as float32.
    # `nearby` has eight int32: the distinct classes among the neighbours in the last two layers,
    # numbered as the detector numbers them, and then −1.
    f"""CREATE TABLE records (
        number INTEGER PRIMARY KEY, time REAL NOT NULL, detector INTEGER NOT NULL,
        id {MIXED_TYPE} NOT NULL, verdict BLOB NOT NULL, distances BLOB NOT NULL,
        nearby BLOB NOT NULL)""",
    # Queued inputs. `suggestions` has up to five classes as int32, or else `wholes.PART`s.
    # `turn` is the place in the queue. `label` is null while the item is open, and `changed` is the
    # `last_change` at which that was set.
    f"""CREATE TABLE items (
        number INTEGER PRIMARY KEY, id {MIXED_TYPE} NOT NULL, verdict BLOB NOT NULL,
        suggestions BLOB NOT NULL, spot_check INTEGER NOT NULL, turn REAL NOT NULL, label INTEGER,
        changed INTEGER, skips INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX open_items ON items (skips, turn) WHERE label IS NULL",
    "CREATE INDEX changed_items ON items (changed) WHERE changed IS NOT NULL",
    "CREATE INDEX spot_checks ON items (turn, label, skips) WHERE spot_check = 1",
    # Unless previews are off. `source` is the text, or the path if `is_file`, and `digest`
    # recognises the input. `thumbnail` is the small preview, if that differs.
    """CREATE TABLE samples (
        number INTEGER PRIMARY KEY, is_file INTEGER NOT NULL, digest BLOB, source TEXT,
        thumbnail BLOB, preview BLOB NOT NULL)""",
    # `model` ends in `payloads.TRAINED` if the input is among its training data. `sketch` has up to
    # 128 float16 for finding similar items, and the other blobs are from `payloads.pack`. In
    # `evidence`, arrays named `*_classes` hold the journal's classes, and `parts.*` a row a word.
    """CREATE TABLE observations (
        number INTEGER PRIMARY KEY, model TEXT NOT NULL, sketch BLOB NOT NULL,
        evidence BLOB NOT NULL, outputs BLOB NOT NULL, vectors BLOB NOT NULL)""",
    # Items that are on somebody's screen.
    "CREATE TABLE leases (number INTEGER PRIMARY KEY, holder TEXT NOT NULL, until REAL NOT NULL)",
    # What reviewers did. A repeated request is recognised by its `key`.
    """CREATE TABLE actions (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE NOT NULL, reviewer TEXT NOT NULL,
        time REAL NOT NULL, undone INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX actions_by_reviewer ON actions (reviewer, serial)",
    # The items that each action concerned. A skip has no `label`.
    """CREATE TABLE decisions (
        number INTEGER NOT NULL, action INTEGER NOT NULL, label INTEGER,
        PRIMARY KEY (number, action)) WITHOUT ROWID""",
    "CREATE INDEX decisions_by_action ON decisions (action)",
    """CREATE TABLE skipped (
        reviewer TEXT NOT NULL, number INTEGER NOT NULL,
        PRIMARY KEY (reviewer, number)) WITHOUT ROWID""",
)
_SECOND_TABLES = (
    # The arguments of each detector's calibration, in JSON. A budget for classes is a pair of the
    # classes and the limit.
    "CREATE TABLE guarantees (detector INTEGER PRIMARY KEY, arguments TEXT NOT NULL)",
    # Inputs with ids of their own. `content` digests all that the model was given, and the segment.
    "CREATE TABLE named (number INTEGER PRIMARY KEY, id TEXT NOT NULL, content BLOB NOT NULL)",
    "CREATE INDEX named_by_id ON named (id, content)",
    # An item's values by column in JSON, if it has several columns and previews are on.
    "CREATE TABLE cells (number INTEGER PRIMARY KEY, cells TEXT NOT NULL)",
    # Why the input could not be judged, if so. It then has no observation, and its classes are −2.
    "ALTER TABLE items ADD COLUMN problem TEXT NOT NULL DEFAULT ''",
    # Release 2.0 wrote its condition in a way that only SQLite takes.
    "DROP INDEX spot_checks",
    "CREATE INDEX spot_checks ON items (turn, label, skips) WHERE spot_check = 1",
    "CREATE TABLE locks (name TEXT PRIMARY KEY, holder TEXT NOT NULL, until REAL NOT NULL)",
    # The segment 0 is that of inputs without one, and has no row.
    "CREATE TABLE segments (number INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL)",
    "CREATE INDEX records_by_time ON records (time)",
    "ALTER TABLE items ADD COLUMN late INTEGER NOT NULL DEFAULT 0",
    # When `assess` queued it, which may be long after the time of its verdict.
    "ALTER TABLE items ADD COLUMN queued REAL",
    "CREATE INDEX late_items ON items (number) WHERE late > 0",
    # A second model's, by digests. `number` is any record, or −1 less the position in a pool.
    """CREATE TABLE replies (
        content TEXT NOT NULL, model TEXT NOT NULL, label INTEGER NOT NULL, number INTEGER,
        PRIMARY KEY (content, model)) WITHOUT ROWID""",
    "CREATE INDEX replies_by_record ON replies (number)",
    # Webhooks that have not been delivered. `number` is the item's, or 0 for an alert.
    """CREATE TABLE outbox (
        key TEXT PRIMARY KEY, number INTEGER NOT NULL, position INTEGER NOT NULL,
        body TEXT NOT NULL, attempts INTEGER NOT NULL, due REAL NOT NULL)""",
    "CREATE INDEX outbox_by_item ON outbox (number, position)",
)
# What a team needs. `answers` has each person's newest answer to an item, and follows from the log.
_TEAM_TABLES = (
    "ALTER TABLE actions ADD COLUMN kind TEXT NOT NULL DEFAULT 'ruling'",
    "ALTER TABLE items ADD COLUMN disputed INTEGER NOT NULL DEFAULT 0",
    "CREATE INDEX disputed_items ON items (changed) WHERE disputed = 1",
    """CREATE TABLE answers (
        action INTEGER NOT NULL, number INTEGER NOT NULL, reviewer TEXT NOT NULL,
        time REAL NOT NULL, label INTEGER NOT NULL, words TEXT NOT NULL,
        PRIMARY KEY (action, number)) WITHOUT ROWID""",
    "CREATE UNIQUE INDEX answers_by_item ON answers (number, reviewer)",
    "CREATE INDEX answers_by_reviewer ON answers (reviewer, action, number)",
    # Items that were drawn for a second answer, each with its lease.
    """CREATE TABLE seconds (
        number INTEGER PRIMARY KEY, until REAL NOT NULL, wanted INTEGER NOT NULL DEFAULT 1,
        holder TEXT NOT NULL DEFAULT '', reviewer TEXT, held REAL NOT NULL DEFAULT 0)""",
    "CREATE INDEX wanted_seconds ON seconds (until) WHERE wanted = 1",
    # Who was shown an item's answer, and so cannot give a blind one.
    """CREATE TABLE informed (
        reviewer TEXT NOT NULL, number INTEGER NOT NULL,
        PRIMARY KEY (reviewer, number)) WITHOUT ROWID""",
    """CREATE TABLE proposals (
        number INTEGER NOT NULL, action INTEGER NOT NULL, name TEXT NOT NULL,
        PRIMARY KEY (number, action)) WITHOUT ROWID""",
    "CREATE TABLE guidance (class INTEGER PRIMARY KEY, line TEXT NOT NULL)",
    """CREATE TABLE links (
        name TEXT PRIMARY KEY, role TEXT NOT NULL, made REAL NOT NULL, revoked REAL,
        cookie_hash TEXT UNIQUE NOT NULL, key_hash TEXT NOT NULL)""",
)
# For a run that began with a pool. `pool` has one row, and `guesses` one entry for each position.
_POOL_TABLES = (
    """CREATE TABLE pool (
        round INTEGER NOT NULL, attempt INTEGER NOT NULL, named INTEGER NOT NULL,
        classes INTEGER NOT NULL, foreseen INTEGER, closed INTEGER NOT NULL,
        guesses BLOB NOT NULL)""",
    """CREATE TABLE pool_items (
        number INTEGER PRIMARY KEY, position INTEGER NOT NULL, round INTEGER NOT NULL,
        classes INTEGER NOT NULL, attempt INTEGER NOT NULL, chance REAL NOT NULL,
        stake REAL NOT NULL, doubt REAL NOT NULL)""",
)
# For labels that have parts. `lengths` describe the texts in which the parts lie.
_CODE_TABLES = (
    # Each of the `parts` is three int32: its start, its end and its class.
    """CREATE TABLE codebook (
        code INTEGER PRIMARY KEY, digest TEXT UNIQUE NOT NULL, parts BLOB NOT NULL)""",
    """CREATE TABLE uses (
        number INTEGER NOT NULL, code INTEGER NOT NULL,
        PRIMARY KEY (number, code)) WITHOUT ROWID""",
    "CREATE INDEX uses_by_code ON uses (code)",
    """CREATE TABLE lengths (
        number INTEGER PRIMARY KEY, characters INTEGER NOT NULL, spacing INTEGER NOT NULL)""",
)


def before_reply(verdicts: np.ndarray, name: str) -> np.ndarray:
    """One of the `AIDED_FIELDS`, as it was before any second model was asked."""
    return np.where(verdicts["asked"], verdicts[f"unaided_{name}"], verdicts[name])


def folded(text: str) -> str:
    """A text as a search compares it: without case, accents and underscores."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    return plain.casefold().replace("_", " ")


def searchable(name: int | str, source: str | None, cells: str | None) -> str:
    """The `words` of an answer about the input with this id, text or path, and cells."""
    parts = [name, source or "", *json.loads(cells or "{}").values()]
    text = " ".join(map(str, parts))[:SEARCHED_CHARACTERS]
    return folded(text.encode(errors="replace").decode().replace("\0", " "))


def refuse_newer(version: int, place: object) -> None:
    if version > len(MIGRATIONS):
        raise Error(
            f"{place} has journal format {version}, and this layerknn reads up to "
            f"{len(MIGRATIONS)}. Upgrade layerknn."
        )


def _to_format_1(connection: Connection) -> None:
    for statement in _FIRST_TABLES:
        connection.execute(statement)
    counters = dict.fromkeys(("last_record", "last_change", "learnt", "dropped"), 0)
    settings = {"identity": secrets.token_hex(16), "classes": "[]", "limit": None, **counters}
    for name, value in settings.items():
        put(connection, name, value)


def _to_format_2(connection: Connection) -> None:
    for statement in (*_SECOND_TABLES, *_TEAM_TABLES, *_POOL_TABLES, *_CODE_TABLES):
        connection.execute(statement)
    put(connection, "last_of_format_1", setting(connection, "last_record"))
    for name, value in {"erasing": 0, "least_chance": 1.0, "last_guidance": 0}.items():
        put(connection, name, value)
    for table in ("records", "items"):
        query = f"UPDATE {table} SET verdict = CAST(verdict || ? AS BLOB)"
        connection.execute(query, [bytes(VERDICT.itemsize - _FIRST_VERDICT_BYTES)])
    given = connection.execute(
        "SELECT action, number, reviewer, time, decisions.label, id, source FROM decisions "
        "JOIN actions ON serial = action JOIN items USING (number) LEFT JOIN samples "
        "USING (number) WHERE decisions.label IS NOT NULL AND undone = 0 ORDER BY action"
    )
    connection.executemany(
        "INSERT INTO answers (action, number, reviewer, time, label, words) "
        "VALUES (?, ?, ?, ?, ?, ?)",
        {x[1:3]: (*x[:5], searchable(x[5], x[6], None)) for x in given}.values(),
    )
    found = connection.execute("SELECT number, max_risk, confidence_level FROM detectors")
    for number, max_risk, level in found.fetchall():
        known = {"max_risk": max_risk} | ({} if level is None else {"confidence_level": level})
        connection.execute(
            "INSERT INTO guarantees (detector, arguments) VALUES (?, ?)",
            (number, json.dumps(known)),
        )


# Step n takes a journal of format n to n + 1. A new one has the format 0.
MIGRATIONS: list[Callable[[Connection], None]] = [_to_format_1, _to_format_2]
