"""`queue`, `review`, `link`, `learn`, `journal` and `erase`: the commands on the journal."""

import re
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from layerknn.cli import options, output
from layerknn.core.errors import Error, require
from layerknn.core.wording import command, counted, in_bytes
from layerknn.data.tables import writing
from layerknn.journal.address import Address

if TYPE_CHECKING:
    from layerknn.run import Run

SHOWN = 10
_INPUT_COLUMNS = 4
_OF_APP = ("port", "host", "allow_host", "no_browser", "second_answers", "name_header", "lead")
_OF_FILE = ("reviewer", "encoding", "sheet", "as_json")
_WITHOUT_DATA = ("folder", "journal", "as_json", "undo", "approximate", "threads", "search_device")
address = options.group(
    click.option(
        "--port", type=click.IntRange(0, 65535), default=8077, metavar="N", show_default=True,
        help="The app's port. With 0 it takes any free one.",
    ),
    click.option(
        "--host", default="127.0.0.1", metavar="ADDRESS", show_default=True,
        help="Where the app listens. Any other address exposes private data, without encryption.",
    ),
    click.option(
        "--allow-host", multiple=True, metavar="NAME", help="The app's public name behind a proxy."
    ),
    click.option("--no-browser", is_flag=True, help="Only print the app's address."),
)  # fmt: skip


def place(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `serve_review` that the options of `address` give."""
    found = {"host": given["host"], "port": given["port"], "allow_hosts": given["allow_host"]}
    return found | {"browser": not given["no_browser"]}


@options.command("queue runs/bert --out queue.xlsx", "queue runs/bert --out queue.csv --limit 200")
@options.folder
@options.out_file(*writing.SUFFIXES)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first N items.")
@options.journal
@options.as_json
def queue(
    folder: Path, out: Path | None, limit: int | None, journal: Address | None, as_json: bool
) -> None:
    """Write the inputs that wait for review to a sheet.

    Fill in its column "label", and apply it with layerknn review DIR FILE.
    """
    from layerknn.journal.forms import forms_of

    run = opened(folder, journal)
    sheet, total = run.sheet(out, limit), run.journal_info()["open"]
    if out:
        lines = [
            f"Wrote {len(sheet):,} of the {counted(total, 'open item')} to {out}.",
            f"{forms_of(run.repository._classes).instruction} An empty cell leaves its item open.",
            f"Then run: {command('review', folder, out, journal=journal)}",
        ]
    elif as_json and sheet.empty:
        output.show([], as_json)
        return
    elif output.deliver([sheet], None, as_json):
        shown = sheet.drop(columns=["time", "label", "check"]).head(SHOWN)
        # Of a wide table, only the first few columns fit between the id and the classes.
        rows = list(writing.records([shown.drop(columns=shown.columns[2 + _INPUT_COLUMNS : -3])]))
        short = [{k: x[:50] if isinstance(x, str) else x for k, x in r.items()} for r in rows]
        first = [output.table(short), "\nFor a sheet to fill in, add --out FILE."] if rows else []
        lines = [f"The queue has {counted(total, 'open item')}.", *first]
    else:
        return
    result = {"out": str(out), "items": len(sheet), "open": total}
    output.show(result, as_json, *(lines if total else ["The queue is empty."]))


@options.command("review runs/bert", "review runs/bert queue.xlsx --reviewer Ada")
@options.folder
@click.argument(
    "file", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option("--reviewer", default="", metavar="NAME", help="Who filled in FILE.")
@options.file_format
@address
@click.option(
    "--second-answers", type=click.FloatRange(0, 1), default=0.05, metavar="SHARE",
    show_default=True, help="The share of items that a second reviewer answers too, blind.",
)  # fmt: skip
@click.option(
    "--name-header", metavar="HEADER", help="Where a single-sign-on proxy names each person."
)
@click.option("--lead", multiple=True, metavar="NAME", help="A lead among the proxy's names.")
@options.journal
@options.as_json
def review(folder: Path, file: Path | None, journal: Address | None, **given: Any) -> None:
    """Answer the queue in a web app, or from a FILE of answers.

    FILE is a filled-in sheet from layerknn queue, or the decisions that a report exported. Either
    all of its answers are stored or none. It may also hold the steps that the app could not send.
    """
    run = opened(folder, journal, needed=False)
    if file is None:
        _refuse(_OF_FILE, "needs FILE")
        from layerknn.web.serving import serve_review

        say = partial(output.show, None, False)
        team = {x: given[x] for x in ("second_answers", "name_header")} | {"leads": given["lead"]}
        serve_review(run, announce=say, **place(given), **team)
        return
    _refuse(_OF_APP, "is for the app, which starts without FILE")
    applied: Any
    if _has_steps(file):
        _refuse(_OF_FILE[:-1], "does not go with a file from the app, which names its reviewers")
        require("pydantic", "app")
        from layerknn.web import steps

        applied = steps.replay(run, file)
    else:
        applied = run.review_file(file, **{x: given[x] for x in _OF_FILE[:-1]})
    left = run.journal_info()["open"]
    output.show(
        {**asdict(applied), "open": left},
        given["as_json"],
        str(applied),
        f"The queue still has {counted(left, 'open item')}." if left else "The queue is empty.",
        f"To learn from the answers, run: {command('learn', folder, journal=journal)}",
    )


def _has_steps(file: Path) -> bool:
    """Whether it is what the app saves when it cannot reach its server."""
    with file.open("rb") as stream:
        return file.suffix.lower() == ".json" and b'"layerknn_steps"' in stream.read(200)


@options.command(
    "link runs/bert Ada --address https://review.example.com",
    "link runs/bert",
    "link runs/bert Ada --revoke",
)
@options.folder
@click.argument("name", required=False)
@click.option("--lead", is_flag=True, help="Also lets them settle, change classes and learn.")
@click.option(
    "--address", default="http://127.0.0.1:8077", metavar="URL", show_default=True,
    help="Where their browser reaches the app.",
)  # fmt: skip
@click.option("--revoke", is_flag=True, help="Lock NAME out. Their answers stay.")
@options.journal
@options.as_json
def link(
    folder: Path, name: str | None, journal: Address | None, as_json: bool, **given: Any
) -> None:
    """Make, revoke or list reviewers' personal links to the app.

    A link is shown only once. A new one for the same NAME ends the old one.
    """
    from layerknn.web import links

    run = opened(folder, journal)
    if name is None:
        _refuse(given, "needs NAME")
        rows = [
            asdict(x)
            | {
                "made": x.made.isoformat(timespec="seconds"),
                "revoked": x.revoked and x.revoked.isoformat(timespec="seconds"),
            }
            for x in links.list_links(run)
        ]
        none = f"Nobody has a link yet. Run: {command('link', folder, 'NAME', journal=journal)}"
        output.show(rows, as_json, output.table(rows) if rows else none)
    elif given["revoke"]:
        _refuse(("lead", "address"), "does not go with --revoke")
        links.revoke_link(run, name)
        output.show({"revoked": name}, as_json, f"Revoked the link of {name}.")
    else:
        made = links.make_link(run, name, lead=given["lead"], address=given["address"])
        said = f"Give this link to {name} alone. It is not stored, so it cannot be shown again."
        output.show({"link": made}, as_json, said, made)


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
        _refuse(
            {"data", *given} - {*_WITHOUT_DATA},
            "does not go with --undo" if undo else "needs --data",
        )
    run = opened(folder, given["journal"])
    if undo:
        removed = run.undo_learn().last_removal
        assert removed is not None
        rows = counted(removed.rows, "row")
        said = f"Undid the last learn, and removed its {rows}. The answers stay."
        output.show({"removed": removed.rows}, as_json, said)
        return
    if data is None:
        wanted = {x: given[x] for x in ("approximate", "threads")}
        wanted["device"] = given["search_device"]
        result = run.learn(**{x: y for x, y in wanted.items() if y is not None}).last_learn
    else:
        from layerknn.cli.jobs import open_job

        with open_job(folder, data, given, labelled=False, fitted=False) as job:
            result = job.monitor.learn(job.data, **job.search).last_learn
    assert result is not None
    from layerknn.learning.pool.rounds import PoolResult

    undoable = result.changed and not isinstance(result, PoolResult)
    hint = ["To take this back, add --undo."] if undoable else []
    output.show(asdict(result), as_json, str(result), *hint)


def opened(folder: Path, journal: Address | None, needed: bool = True) -> "Run":
    """The run. If its journal is `needed`, a misspelt one does not pass for empty."""
    from layerknn.run import Run

    run = Run(folder, journal)
    if needed and journal and not (found := run._state.journal).exists():
        raise Error(f"There is no journal {found.path}. Check its spelling.")
    return run


def _refuse(names: Any, reason: str) -> None:
    """Refuses any of these options that was given, rather than ignoring it."""
    context = click.get_current_context()
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") == ParameterSource.COMMANDLINE
        if given and option.name in names:
            raise click.UsageError(f"{option.opts[0]} {reason}.")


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
@options.out_file(*writing.SUFFIXES)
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
    run = opened(folder, given["journal"], needed=limit is None)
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
    run = opened(folder, journal)
    gone = (run.erase(records=ids) if records else run.erase(ids)).last_removal
    assert gone is not None
    said = f"Erased {counted(gone.records, 'record')} and {counted(gone.rows, 'row')}."
    output.show(asdict(gone), as_json, said)
