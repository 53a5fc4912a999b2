"""`label` and `labels`: from inputs without labels to a file of proven ones."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from layerknn.cli import options, output
from layerknn.cli.journal import open_run
from layerknn.core.errors import require
from layerknn.core.wording import command
from layerknn.data.tables import writers

_OF_A_POOL = "class_names", "encoder", "max_risk", "batch_size", "ask_cost"


@options.command(
    "label tickets.csv --class-names classes.txt --encoder intfloat/e5-small-v2 --out runs/tickets",
    "label photos/ --class-names cat,dog --encoder timm:resnet18 --max-risk 0.02 --out runs/pets",
)
@options.data
@click.option(
    "--class-names",
    type=options.class_names,
    metavar="A,B,...|FILE",
    required=True,
    help="The classes. A lead can add more in the app.",
)
@options.out_folder
@click.option(
    "--encoder",
    metavar="NAME",
    help="The model that compares inputs: a Hugging Face name or folder, timm:NAME or "
    "module:function. A table of features needs none.",
)
@click.option("--model", metavar="MODEL", help="A classifier to start from, as for build.")
@click.option("--examples", type=options.EXISTING, metavar="DATA", help="A few labelled inputs.")
@click.option(
    "--max-risk",
    type=options.PROPORTION,
    metavar="R",
    help="The highest share of wrong labels.  [default: 0.05]",
)
@click.option("--no-app", is_flag=True, help="Only fill the queue, for sheets or a later review.")
@options.asking
@options.ask_cost
@options.listening
@options.preprocessing
@options.reading
@options.batch_size
@options.device
def label(data: Path, out: Path, no_app: bool, **given: Any) -> None:
    """Label DATA with as few answers from people as it takes.

    A web app asks about the inputs that teach most, and then about random ones that prove the rest.
    It ends with a download of all labels. DATA is as for build, and needs no labels.

    Stop it with Ctrl-C at any time. The same command resumes it.
    """
    output.aside(output.LOADING)
    from layerknn.cli import jobs
    from layerknn.monitor.monitor import Monitor
    from layerknn.monitor.pool import has_begun
    from layerknn.web.hosting import serve_review

    if not no_app:  # Before the slow work.
        require("fastapi", "app")
    files, choices = jobs.files(data, given), options.chosen(given, *_OF_A_POOL)
    ask = jobs.second_model(given)
    if has_begun(out, files, given["class_names"], given["max_risk"]):
        # The work needs no model, unless a second one is asked.
        again = options.chosen(given, "encoder", "model") if ask else {}
        run = Monitor.open(out, ask=ask, **again)
    else:
        examples = given["examples"] and jobs.files(given["examples"], given)
        choices |= {"examples": examples, "model_options": jobs.model_options(given)}
        # Only the examples have labels.
        files = jobs.files(data, given | {"label_column": None}) if examples else files
        run = Monitor.from_unlabelled(given["model"], files, out, ask=ask, **choices)
    if (standing := run._state.pool()).due:
        standing = run.learn()._state.pool()
    output.say(str(standing.progress))
    if no_app:
        step = f"{command('labels', out)} --out FILE" if standing.proven else command("review", out)
        output.say(f"Next: {step}")
    else:
        serve_review(run, announce=output.say, **options.place(given))


@options.command("labels runs/tickets", "labels runs/tickets --out labels.xlsx")
@options.folder
@options.out_file(*writers.SUFFIXES)
@options.as_json
def labels(folder: Path, out: Path | None, as_json: bool) -> None:
    """Tell how far the labelling has come, and write the labels.

    Until they are proved, the file has only those that people gave.
    """
    run = open_run(folder, None, needed=False)
    progress = run._state.pool().progress
    lines = [str(progress)]
    if out:
        run.write_labels(out)
        unfinished = " It has only people's labels, since the others are not proved yet."
        lines.append(f"Wrote {out}.{'' if progress.proven else unfinished}")
    output.show(asdict(progress) | {"out": out and str(out)}, as_json, *lines)
