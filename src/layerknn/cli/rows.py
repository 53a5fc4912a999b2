"""The commands that audit, correct and condense the stored rows, and change their classes."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerknn.cli import options, output
from layerknn.cli.info import described, next_step, sentences
from layerknn.core.errors import some
from layerknn.data.tables import writers
from layerknn.journal.address import Address

if TYPE_CHECKING:
    from layerknn.run import Run

SHOWN = 20


@options.command("audit runs/bert --out suspects.csv")
@options.folder
@options.out_file(*writers.SUFFIXES)
@options.approximate
@click.option("--device", metavar="DEVICE", help="A torch device to search on.")
@options.as_json
def audit(
    folder: Path, out: Path | None, approximate: bool, device: str | None, as_json: bool
) -> None:
    """Find training labels that are probably wrong.

    The columns are id, label, suggested_label, suspicion and flagged, with the classes' names if
    there are any. Without --out, a terminal shows the most suspect rows, and a pipe gets every row
    as CSV.

    Correct the column label in the file from --out, and give it to relabel. The column
    audited_label keeps the labels as they were, so that an unedited row is refused if it would undo
    a later correction.
    """
    from layerknn.audit.labels import audit_labels
    from layerknn.core.tasks import MULTILABEL, SINGLE, task_of
    from layerknn.data.labels import AUDITED
    from layerknn.journal.sheets import in_words
    from layerknn.repository import Repository

    repository = Repository.open(folder)
    frame = audit_labels(repository, device=device, approximate=approximate)
    if (task := task_of(repository._classes)).name == MULTILABEL:
        for column in ("label", "suggested_label"):
            frame[column] = [task.cell(task.one(tags)) for tags in frame[column]]
    elif task.name == SINGLE and repository.class_names:
        frame = in_words(frame, repository._classes)
    if output.deliver([frame.assign(**{AUDITED: frame["label"]})], out, as_json):
        flagged = int(frame["flagged"].sum())
        output.show(
            {"out": str(out), "samples": len(frame), "flagged": flagged},
            as_json,
            f"{flagged:,} of {len(frame):,} labels are flagged. The most suspect:\n",
            output.table(list(writers.records([frame.head(SHOWN)]))),
            f"\nEvery row is in {out}." if out else "\nFor every row, add --out FILE.",
        )


@options.command("relabel runs/bert corrections.csv")
@options.folder
@options.label_file
@options.as_json
def relabel(folder: Path, file: Path, as_json: bool, **given: Any) -> None:
    """Correct the labels of stored training samples.

    FILE is a table of ids and labels, such as the report's corrections or audit's file after
    editing. A label is a class's name or index, a list of tags, or a word's tag such as B-PER.
    Every row is applied, or none. Run calibrate afterwards, since any guarantee is then void.
    """
    from layerknn.run import Run

    run = Run.open(folder)
    counts = run.relabel_file(file, **given)
    lines = [f"Changed {counts['changed']:,} of the {counts['rows']:,} labels in {file}."]
    if run.void:
        lines.append(
            "Any guarantee of the detector is void until you run layerknn calibrate or fit."
        )
    output.show(counts, as_json, *lines)


@options.command("condense runs/bert --fraction 0.1 --out runs/bert-small")
@options.folder
@click.option(
    "--fraction",
    type=options.PROPORTION,
    metavar="F",
    required=True,
    help="The share of samples to keep, such as 0.1.",
)
@options.out_folder
@options.as_json
def condense(folder: Path, fraction: float, out: Path, as_json: bool) -> None:
    """Make a smaller run from the samples that matter most.

    It has no detector, so run fit on it next.
    """
    from layerknn.repository import Repository

    facts = described(Repository.open(folder).condense(out, fraction=fraction).path)
    output.show(facts, as_json, sentences(facts)[0], *next_step(facts, out))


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

    _show_classes(Run.open(folder).add_classes(names), as_json)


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
    _show_classes(Run(folder, journal).rename_classes(asked), as_json)


def _show_classes(run: "Run", as_json: bool) -> None:
    names = run.repository.class_names or ()
    line = f"The run has {len(names):,} classes: {some(names, 20)}."
    output.show({"class_names": names}, as_json, line)
