"""`outcomes`: true labels that arrived by themselves."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from layerknn.cli import options, output
from layerknn.cli.review import opened
from layerknn.core.wording import command
from layerknn.journal.address import Address


@options.command(
    "outcomes runs/bert closed-tickets.csv",
    "outcomes runs/bert export.xlsx --id-column ticket --label-column final_team",
)
@options.folder
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.column("label")
@options.column("id")
@options.file_format
@options.journal
@options.as_json
def outcomes(
    folder: Path, file: Path, journal: Address | None, as_json: bool, **given: Any
) -> None:
    """Store true labels that arrived later for recorded inputs.

    FILE is a table with the inputs' own ids or their record numbers, and their labels. It may be
    about any of them, such as the complaints alone. Either all of its labels are stored or none.
    """
    applied = opened(folder, journal).outcomes_file(file, **given)
    hint = f"To see what they show, run: {command('status', folder, journal=journal)}"
    output.show(asdict(applied), as_json, str(applied), hint)
