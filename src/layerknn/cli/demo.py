"""`layerknn demo`: the whole loop on scikit-learn's digits."""

import secrets
import shlex
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from layerknn.cli import output
from layerknn.core.errors import Error, some
from layerknn.core.wording import command, counted

if TYPE_CHECKING:
    from layerknn.cli.demo_data import Day

WIDTH, INDENT = 80, " " * 5


@click.command()
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Keep the run here.")
def demo(out: Path | None) -> None:
    """Watch a new class being held back, named and learnt.

    It leaves a run with a drift and an open queue, to try the other commands on.
    """
    if out and out.exists() and (found := sorted(x.name for x in out.iterdir())):
        raise Error(f"{out} already holds {some(found)}. Give --out a new folder, or leave it out.")
    from layerknn.cli import demo_data as story

    # The run has to outlast this command, so that the others can be tried on it.
    folder = (out or Path(tempfile.mkdtemp(prefix="layerknn-demo-"), "digits")).absolute()
    deck = story.Deck()
    first = deck.dealt(story.FIRST)
    _say(
        f"layerknn reads handwritten digits for a week. It starts from {len(first.truth)} labelled "
        f"ones, with no {story.LEARNT} and no {story.LEFT} among them, and needs no model. At most "
        f"{story.MAX_RISK:.0%} of the answers that it accepts may be wrong. People see the others, "
        "and a few random spot checks.",
        "The reviewer is simulated from the true labels. Each evening it answers the queue, and "
        "layerknn learns from that.",
    )
    monitor = story.built(first, folder)
    days = list(story.week(monitor, deck))
    click.echo("\n".join(_table(days)) + "\n")
    new, labelled = folder / "new.npz", folder / "labelled.npz"
    deck.dealt(story.NEW).save(new, labelled=False)
    (fresh := deck.dealt(story.LABELLED)).save(labelled, labelled=True)
    report = monitor.report(fresh.labelled, folder / "report.html")
    accepted, wrong = sum(x.accepted.sum() for x in days), sum(x.wrong.sum() for x in days)
    _say(f"In all, {wrong} of {accepted} accepted answers were wrong: {wrong / accepted:.1%}.")
    click.echo(f"This report shows the evidence for {len(fresh.truth)} further digits:\n{report}\n")
    _say(f"Now it is your turn. The queue has {counted(len(monitor.queue()), 'open item')}.")
    for purpose, line in _suggestions(folder, new, labelled, report):
        click.echo(f"# {purpose}\n{line}")


def _say(*paragraphs: str) -> None:
    for paragraph in paragraphs:
        click.echo(textwrap.fill(paragraph, WIDTH) + "\n")


def _table(days: Sequence["Day"]) -> Iterator[str]:
    """A line for each day, with a sentence below those on which the story turns."""
    rows = [
        {
            "Day": number,
            "Inputs": len(day.truth),
            "Accepted": int(day.accepted.sum()),
            "Wrong among those": int(day.wrong.sum()),
            "Seen by people": int(day.queued.sum()),
        }
        for number, day in enumerate(days, 1)
    ]
    head, *lines = output.table(rows).splitlines()
    yield head
    named: list[str] = []
    for day, line in zip(days, lines, strict=True):
        yield line
        turns = [_learnt(day, name) for name in named]
        turns += [_held_back(day, name, answered=day is not days[-1]) for name in day.added]
        for turn in turns:
            yield textwrap.indent(textwrap.fill(turn, WIDTH - len(INDENT)), INDENT)
        named = day.added


def _held_back(day: "Day", name: str, answered: bool) -> str:
    held = ~day.accepted[day.truth == name]
    return (
        f'A new class appears. Of {len(held)} inputs that show a "{name}", {held.sum()} are held '
        "back, before anybody has labelled one. The reviewer names the class, and "
        + ("answers them." if answered else "leaves today's queue to you.")
    )


def _learnt(day: "Day", name: str) -> str:
    right = (day.accepted & ~day.wrong)[day.truth == name]
    return (
        f'The class is learnt. Of {len(right)} inputs that show a "{name}", {right.sum()} are '
        "accepted with that answer."
    )


def _suggestions(run: Path, new: Path, labelled: Path, report: Path) -> Iterator[tuple[str, str]]:
    """What to try next, in order, each with its line for the shell."""
    # After `make demo`, the program is in an environment that has not been activated. The status
    # and the pages print commands too, so it would not do to give its path in these alone.
    program, found = Path(sys.argv[0]).absolute(), shutil.which("layerknn")
    if program.name == "layerknn" and not (found and program.samefile(found)):
        path = shlex.quote(str(program.parent))
        yield "Let your shell find layerknn.", f'export PATH={path}:"$PATH"'
    yield "See the alert about the new inputs.", command("status", run)
    hint = 'The new digit is under "Another class". Ctrl-C stops the app.'
    yield f"Answer the queue. {hint}", command("review", run)
    yield "Learn from your answers. To take that back, add --undo.", command("learn", run)
    yield "Judge and record the next day.", command("assess", run, new, "--record")
    yield "Write the report again.", command("report", run, labelled, "--out", report)
    yield "Prove the budget anew on fresh labels.", command("calibrate", run, labelled)
    yield "Look for wrong labels.", command("audit", run)
    yield "Describe the run.", command("info", run)
    token = f"LAYERKNN_API_TOKEN={secrets.token_hex(12)}"
    yield "Serve it to programs that send this token.", f"{token} {command('serve', run)}"
