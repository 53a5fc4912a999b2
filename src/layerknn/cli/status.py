"""`status`: drift, error rates and the budget."""

from pathlib import Path
from typing import Any

import click

from layerknn.cli import options, output
from layerknn.cli.journal import open_run

# A refusal exits with 1, and a wrong use of the command with 2.
ALERT = 3


@options.command(
    "status runs/bert",
    "status runs/bert --since 7d --json",
    "status runs/bert --segment acme",
    "status runs/bert new.csv",
)
@options.folder
@click.argument("data", type=options.EXISTING, required=False)
@click.option(
    "--since",
    metavar="WHEN",
    help="Begin at this date or time, or so long ago: 2026-03-01, 7d or 12h.",
)
@click.option(
    "--segment",
    metavar="NAME",
    help="Only this segment of the journal. With DATA, the column that has its segments.",
)
@options.out_file(".html", ".htm")
@options.journal
@options.running
def status(
    folder: Path,
    data: Path | None,
    since: str | None,
    segment: str | None,
    out: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Tell whether inputs have drifted, and the budget holds.

    Without DATA, this reads the journal that assess --record fills, and loads no model. With DATA,
    it judges that batch alone, uses its labels if it has any, and stores nothing.

    The exit status is 3 if the inputs have drifted, a budget is broken, or far less than usual is
    accepted. It is 0 without such an alert, and 1 or 2 if the command itself failed.
    """
    if data is not None and (since is not None or given["journal"] is not None):
        raise click.UsageError("--since and --journal are for the journal. Leave out DATA.")
    run = open_run(folder, given["journal"])
    if data is None:
        from layerknn.learning.pool.standing import Standing

        # A pool's inputs have no verdicts, so the status alone would say that there are none.
        if not as_json and (pool := Standing.of(run.repository, run._state.journal)):
            output.say(str(pool.progress))
            if run._state.detector is None and out is None:
                return
            output.say("\nAs for new inputs:")
        found = run.status(since=since, segment=segment)
    else:
        from layerknn.cli.jobs import open_job
        from layerknn.data.side_data import Column

        column = Column(segment) if segment else None
        with open_job(folder, data, given | {"segment": column}, labelled=None) as job:
            found = job.monitor.status(job.data, segment=column, **job.search)
    if out is not None:
        from layerknn.web.status_page import write_status

        write_status(run, out, found)
    output.show(found.to_dict(), as_json, str(found), *([f"\nWrote {out}."] if out else []))
    if found.alert:
        click.get_current_context().exit(ALERT)
