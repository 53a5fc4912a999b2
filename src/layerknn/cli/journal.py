"""`outcomes`, `learn`, `journal` and `erase`: the commands on what the journal holds."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerknn.cli import options, output
from layerknn.core.errors import Error
from layerknn.core.wording import command, counted, in_bytes
from layerknn.data.tables import writers
from layerknn.journal.address import Address

if TYPE_CHECKING:
    from layerknn.run import Run

_WITHOUT_DATA = ("folder", "journal", "as_json", "undo", "approximate", "threads", "search_device")


def open_run(folder: Path, journal: Address | None, needed: bool = True) -> "Run":
    """The run. If its journal is `needed`, a misspelt one does not pass for empty."""
    from layerknn.run import Run

    run = Run(folder, journal)
    if needed and journal and not (found := run._state.journal).exists():
        raise Error(f"There is no journal {found.path}. Check its spelling.")
    return run


@options.command(
    "outcomes runs/bert closed-tickets.csv",
    "outcomes runs/bert export.xlsx --id-column ticket --label-column final_team",
)
@options.folder
@options.label_file
@options.journal
@options.as_json
def outcomes(
    folder: Path, file: Path, journal: Address | None, as_json: bool, **given: Any
) -> None:
    """Store true labels that arrived later for recorded inputs.

    FILE is a table with the inputs' own ids or their record numbers, and their labels. It may be
    about any of them, such as the complaints alone. Either all of its labels are stored or none.
    """
    applied = open_run(folder, journal).outcomes_file(file, **given)
    hint = f"To see what they show, run: {command('status', folder, journal=journal)}"
    output.show(asdict(applied), as_json, str(applied), hint)


@options.command(
    "learn runs/bert",
    "learn runs/bert --undo",
    "learn runs/bert2 --journal runs/bert/journal.sqlite --data reviewed.csv",
)
@options.folder
@click.option("--undo", is_flag=True, help="Bring back the run as it was before the last learn.")
@click.option(
    "--data",
    type=options.EXISTING,
    help="Reviewed inputs that this model has not seen, as after retraining.",
)
@options.journal
@options.running
def learn(folder: Path, undo: bool, data: Path | None, as_json: bool, **given: Any) -> None:
    """Store the reviewed inputs, and fit the detector again.

    It needs no model, except with --data. The options for the model and for reading go with that
    one. Processes that serve the run follow by themselves.
    """
    if data is None or undo:
        options.refuse(
            {"data", *given} - {*_WITHOUT_DATA},
            "does not go with --undo" if undo else "needs --data",
        )
    run = open_run(folder, given["journal"])
    if undo:
        removed = run.undo_learn().last_removal
        assert removed is not None
        rows = counted(removed.rows, "row")
        said = f"Undid the last learn, and removed its {rows}. The answers stay."
        output.show({"removed": removed.rows}, as_json, said)
        return
    if data is None:
        result = run.learn(**options.search(given)).last_learn
    else:
        from layerknn.cli.jobs import open_job

        with open_job(folder, data, given, labelled=False, fitted=False) as job:
            result = job.monitor.learn(job.data, **job.search).last_learn
    assert result is not None
    from layerknn.learning.pool.rounds import PoolResult

    undoable = result.changed and not isinstance(result, PoolResult)
    hint = ["To take this back, add --undo."] if undoable else []
    output.show(asdict(result), as_json, str(result), *hint)


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([MGT])B?", text.strip().upper())):
        raise ValueError("Write it like 500MB or 10GB.")
    return round(float(match[1]) * 1000 ** (2 + "MGT".index(match[2])))


@options.command(
    "journal runs/bert",
    "journal runs/bert --limit 10GB",
    "journal runs/bert --out reviewed.csv",
    "journal runs/bert --copy-to postgresql://layerknn@db/tickets",
)
@options.folder
@click.option("--limit", type=_size, metavar="SIZE", help="Set how large the journal may grow.")
@options.out_file(*writers.SUFFIXES)
@click.option(
    "--copy-to",
    type=options.JOURNAL,
    metavar="FILE|URL",
    help="Copy it to a new journal, which takes its place.",
)
@click.option("--backup", is_flag=True, help="With --copy-to, keep the old journal in use.")
@options.journal
@options.as_json
def journal(folder: Path, limit: int | None, out: Path | None, as_json: bool, **given: Any) -> None:
    """Describe, limit, copy or export the journal.

    --out writes every reviewed input with its label, to train the next model on.
    """
    target, backup = given["copy_to"], given["backup"]
    if backup and not target:
        raise click.UsageError("--backup needs --copy-to, which says where it goes.")
    run = open_run(folder, given["journal"], needed=limit is None)
    if target:
        run.copy_journal(target, backup=backup)
    copied = f"Copied the journal to {target}."
    if not backup:
        copied += f" From now on name that one, as in: {command('status', folder, journal=target)}"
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
        *([copied] if target else []),
    )


@options.command("erase runs/bert ticket-1042", "erase runs/bert --records 17 18")
@options.folder
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@click.option("--records", is_flag=True, help="The values are record numbers, not the inputs' ids.")
@options.journal
@options.as_json
def erase(
    folder: Path, ids: tuple[str, ...], records: bool, journal: Address | None, as_json: bool
) -> None:
    """Delete recorded inputs for good.

    Every record with an ID goes, and so does any row that it has become. This cannot be undone. If
    it is cut short, run it again.
    """
    run = open_run(folder, journal)
    gone = (run.erase(records=ids) if records else run.erase(ids)).last_removal
    assert gone is not None
    said = f"Erased {counted(gone.records, 'record')} and {counted(gone.rows, 'row')}."
    output.show(asdict(gone), as_json, said)
