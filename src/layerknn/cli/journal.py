"""`journal` and `erase`: what the journal holds, and how to get rid of it."""

import re
from dataclasses import asdict
from pathlib import Path

import click

from layerknn.cli import options, output
from layerknn.core.wording import counted, in_bytes
from layerknn.data.tables import writing


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([MGT])B?", text.strip().upper())):
        raise ValueError("Write it like 500MB or 10GB.")
    return round(float(match[1]) * 1000 ** (2 + "MGT".index(match[2])))


@options.command(
    "journal runs/bert", "journal runs/bert --limit 10GB", "journal runs/bert --out reviewed.csv"
)
@options.folder
@click.option("--limit", type=_size, metavar="SIZE", help="Set how large the journal may grow.")
@options.out_file(*writing.SUFFIXES)
@options.journal
@options.as_json
def journal(
    folder: Path, limit: int | None, out: Path | None, journal: Path | None, as_json: bool
) -> None:
    """Show what the journal holds, limit its size, or export its answers.

    --out writes every reviewed input with its label, to train the next model on.
    """
    from layerknn.journal import retention, reviewing, sheets
    from layerknn.journal.journal import opened
    from layerknn.journal.queue import Queue

    run, kept = opened(folder, journal, needed=limit is None)
    if limit is not None:
        retention.set_limit(kept, limit)
    if out:
        frame = reviewing.answered_items(kept).reset_index()
        frame["time"] = frame["time"].dt.strftime("%Y-%m-%dT%H:%M:%SZ")
        # Ids that repeat were positions in a file, and a table with those is refused as data.
        frame = frame if frame["id"].is_unique else frame.drop(columns="id")
        writing.write([sheets.in_words(frame, run._classes)], out)
    counts = Queue(kept).counts()
    with kept.database.reading() as connection:
        records = connection.execute("SELECT count(*) FROM records").fetchone()[0]
        used, most = retention.used(connection) * kept.path.exists(), retention.limit(connection)
    facts = {"records": records, "open": counts.open, "answered": counts.answered}
    output.show(
        {"path": str(kept.path), **facts, "bytes": used, "limit": most},
        as_json,
        f"{kept.path} takes {in_bytes(used)} of its {in_bytes(most)}.",
        f"It has {counted(records, 'record')}, {counted(counts.open, 'open item')} and "
        f"{counted(counts.answered, 'answer')}.",
        *([f"Wrote the answers to {out}."] if out else []),
    )


@options.command("erase runs/bert ticket-1042", "erase runs/bert --records 17 18")
@options.folder
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.option("--records", is_flag=True, help="The values are record numbers, not the inputs' ids.")
@options.journal
@options.as_json
def erase(
    folder: Path, ids: tuple[str, ...], records: bool, journal: Path | None, as_json: bool
) -> None:
    """Delete recorded inputs for good, also where learn has stored them as rows.

    Every record with one of the ids goes. This cannot be undone.
    """
    from layerknn.journal.journal import opened
    from layerknn.learning import erase as erasing

    run, kept = opened(folder, journal)
    gone = erasing.erase(run, kept, erasing.numbers_of(kept, ids, "number" if records else "id"))
    said = f"Erased {counted(gone.records, 'record')} and {counted(gone.rows, 'row')}."
    output.show(asdict(gone), as_json, said)
