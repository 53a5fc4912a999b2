"""`layerknn demo`: the whole job on scikit-learn's digits."""

import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import click


@click.command()
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Keep the run here.")
def demo(out: Path | None) -> None:
    """Train a small network on digits, find its errors, and fill a queue."""
    from layerknn.cli import demo_data as parts

    # The run has to outlast this command, so that the report and the app can be opened.
    folder = out or Path(tempfile.mkdtemp(prefix="layerknn-demo-"), "digits")
    training, heldout, new = parts.digits()
    click.echo(f"Training a network on {parts.TRAINING} digits, and storing its layers", err=True)
    monitor = parts.built(training, folder)
    click.echo(f"Fitting the detector on {parts.HELD_OUT} other digits", err=True)
    result, truth = monitor.fit(heldout, max_risk=parts.MAX_RISK).assess(new), new[1]
    worst = parts.doubtful(result, truth)
    click.echo(
        f"\nThe model gets {(result.prediction != truth).sum()} of {len(truth)} new digits wrong.\n"
        "AUROC for telling those from the right ones (1 is perfect):\n"
        + "".join(f"  {name:10}{x:.3f}\n" for name, x in parts.aurocs(result, truth).items())
        + f"\nThe most doubtful predictions, with the labels of the {parts.NEIGHBOURS} nearest "
        "training digits by layer:\n"
        + worst.to_string(index=False, float_format="{:.2f}".format, col_space=6)
    )
    report = monitor.report(new, folder / "report.html")
    click.echo(f"\nTo see the training digits behind each prediction, open this report:\n{report}")
    parts.fill_journal(monitor, new)
    # After `make demo`, the command is in an environment that has not been activated.
    program = "layerknn" if shutil.which("layerknn") else sys.argv[0]
    click.echo(
        f"\nThe journal now has {parts.USUAL_DAYS + parts.DRIFTED_DAYS} made-up days of work. "
        f"In the last {parts.DRIFTED_DAYS} the digits are smudged, and some are crosses.\n"
        f"Its status finds {'drift' if monitor.status().drift else 'no drift'}, and "
        f"{len(monitor.queue())} items wait for review. To answer them and see the status, open "
        f"the app:\n{shlex.join([program, 'review', str(folder)])}"
    )
