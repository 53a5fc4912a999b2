"""`queue`, `review` and `link`: the ways in which people answer the queue."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from layerknn.cli import options, output
from layerknn.cli.journal import open_run
from layerknn.core.errors import require
from layerknn.core.wording import command, counted
from layerknn.data.tables import writers
from layerknn.journal.address import Address

SHOWN = 10
_INPUT_COLUMNS = 4
_OF_APP = ("port", "host", "allow_host", "no_browser", "second_answers", "name_header", "lead")
_OF_FILE = ("reviewer", "encoding", "sheet", "as_json")


@options.command("queue runs/bert --out queue.xlsx", "queue runs/bert --out queue.csv --limit 200")
@options.folder
@options.out_file(*writers.SUFFIXES)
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

    run = open_run(folder, journal)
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
        rows = list(writers.records([shown.drop(columns=shown.columns[2 + _INPUT_COLUMNS : -3])]))
        short = [{k: x[:50] if isinstance(x, str) else x for k, x in r.items()} for r in rows]
        first = [output.table(short), "\nFor a sheet to fill in, add --out FILE."] if rows else []
        lines = [f"The queue has {counted(total, 'open item')}.", *first]
    else:
        return
    result = {"out": str(out), "items": len(sheet), "open": total}
    output.show(result, as_json, *(lines if total else ["The queue is empty."]))


@options.command("review runs/bert", "review runs/bert queue.xlsx --reviewer Ada")
@options.folder
@click.argument("file", required=False, type=options.EXISTING_FILE)
@click.option("--reviewer", default="", metavar="NAME", help="Who filled in FILE.")
@options.file_format
@options.listening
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
    run = open_run(folder, journal, needed=False)
    if file is None:
        options.refuse(_OF_FILE, "needs FILE")
        from layerknn.web.hosting import serve_review

        team = {x: given[x] for x in ("second_answers", "name_header")} | {"leads": given["lead"]}
        serve_review(run, announce=output.say, **options.place(given), **team)
        return
    options.refuse(_OF_APP, "is for the app, which starts without FILE")
    applied: Any
    if _has_steps(file):
        options.refuse(
            _OF_FILE[:-1], "does not go with a file from the app, which names its reviewers"
        )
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

    run = open_run(folder, journal)
    if name is None:
        options.refuse(given, "needs NAME")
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
        options.refuse(("lead", "address"), "does not go with --revoke")
        links.revoke_link(run, name)
        output.show({"revoked": name}, as_json, f"Revoked the link of {name}.")
    else:
        made = links.make_link(run, name, lead=given["lead"], address=given["address"])
        said = f"Give this link to {name} alone. It is not stored, so it cannot be shown again."
        output.show({"link": made}, as_json, said, made)
