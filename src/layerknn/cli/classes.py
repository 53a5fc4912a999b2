"""`add-classes` and `rename-classes`: the commands that change a run's classes."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerknn.cli import options, output
from layerknn.core.errors import some
from layerknn.journal.address import Address

if TYPE_CHECKING:
    from layerknn.run import Run


@options.command('add-classes runs/bert "card frozen" chargeback')
@options.folder
@click.argument("names", nargs=-1, required=True)
@options.as_json
def add_classes(folder: Path, names: tuple[str, ...], as_json: bool) -> None:
    """Add the classes NAMES, which the model does not have.

    Reviewers can answer with them at once, and learn stores those answers. No verdict changes
    until then.
    """
    from layerknn.run import Run

    _show(Run.open(folder).add_classes(names), as_json)


@options.command(
    'rename-classes runs/bert refund "refund request"',
    "rename-classes runs/bert lost_card card_gone stolen_card card_gone",
)
@options.folder
@click.argument("names", nargs=-1, required=True, metavar="OLD NEW [OLD NEW]...")
@options.journal
@options.as_json
def rename_classes(
    folder: Path, names: tuple[str, ...], journal: Address | None, as_json: bool
) -> None:
    """Rename classes, or merge them.

    Each class OLD gets the name NEW. All pairs apply at once, and classes that then share a name
    become one. A merge cannot be undone. OLD may also be a class that only the journal has, from an
    earlier model.
    """
    from layerknn.run import Run

    if len(names) % 2:
        raise click.UsageError(
            f'"{names[-1]}" has no new name. Give pairs of an old and a new name, and put a name '
            "with spaces in quotes."
        )
    if len(asked := dict(zip(names[::2], names[1::2], strict=True))) < len(names) // 2:
        raise click.UsageError("A class is renamed twice. Give each old name once.")
    _show(Run(folder, journal).rename_classes(asked), as_json)


def _show(run: "Run", as_json: bool) -> None:
    names = run.repository.class_names or ()
    line = f"The run has {len(names):,} classes: {some(names, 20)}."
    output.show({"class_names": names}, as_json, line)
