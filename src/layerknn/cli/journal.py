"""`journal` and `erase`: what the journal holds, and how to get rid of it."""

import re
from dataclasses import asdict
from pathlib import Path

import click

from layerknn.cli import options, output
from layerknn.cli.review import opened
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
    run = opened(folder, journal, needed=limit is None)
    if limit is not None:
        run.limit_journal(limit)
    if out:
        run.write_reviews(out)
    facts = run.journal_info()
    output.show(
        facts,
        as_json,
        f"{facts['path']} takes {in_bytes(facts['bytes'])} of its {in_bytes(facts['limit'])}.",
        f"It has {counted(facts['records'], 'record')}, {counted(facts['open'], 'open item')} and "
        f"{counted(facts['answered'], 'answer')}.",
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
    run = opened(folder, journal)
    gone = (run.erase(records=ids) if records else run.erase(ids)).last_removal
    assert gone is not None
    said = f"Erased {counted(gone.records, 'record')} and {counted(gone.rows, 'row')}."
    output.show(asdict(gone), as_json, said)
