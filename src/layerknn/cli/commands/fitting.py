"""`fit`, `calibrate` and `evaluate`: the commands that take labelled held-out data."""

from pathlib import Path
from typing import Any

import click

from layerknn.cli import options, output
from layerknn.cli.commands.describing import described, sentences
from layerknn.loading import writing
from layerknn.loading.settings import refuse_given

_guarantees = options.group(
    click.option(
        "--max-risk",
        type=options.PROPORTION,
        metavar="R",
        help="The highest error rate to allow among accepted predictions, such as 0.02.",
    ),
    click.option(
        "--confidence-level",
        type=options.PROPORTION,
        metavar="P",
        help="The probability that --max-risk is kept.  [default: 0.9]",
    ),
    click.option(
        "--coverage",
        type=options.PROPORTION,
        metavar="P",
        help="Give prediction sets that hold the true class this often, such as 0.95.",
    ),
)
_HEADINGS = {
    "auroc": "AUROC",
    "aupr_minus": "AUPR-",
    "aurc": "AURC",
    "coverage_at_risk": "coverage",
    "calibration_error": "ECE",
}


@options.command("fit runs/bert heldout.csv --max-risk 0.02 --coverage 0.95")
@options.folder
@options.data
@_guarantees
@click.option(
    "-k",
    "--k",
    type=click.IntRange(1),
    default=20,
    metavar="N",
    help="Neighbours per layer.  [default: 20]",
)
@click.option(
    "--method",
    type=click.Choice(["evidence", "paper"]),
    default="evidence",
    show_default=True,
    help="The detector.",
)
@click.option(
    "--output-kind",
    type=click.Choice(["auto", "logits", "probabilities"]),
    default="auto",
    show_default=True,
    help="What the model returns.",
)
@options.running
def fit(folder: Path, data: Path, k: int, max_risk: float | None, **given: Any) -> None:
    """Learn the detector from labelled held-out data.

    The model must not have been trained on DATA. 500 samples do well, and a guarantee needs more.
    """
    from layerknn.cli.jobs import open_job

    if max_risk is None:
        refuse_given(given, ["confidence_level"], "without --max-risk")
    names = ("method", "confidence_level", "coverage", "output_kind")
    chosen = {name: given[name] for name in names if given[name] is not None}
    with open_job(folder, data, given, labelled=True, fitted=False) as job:
        job.monitor.fit(job.data, k, max_risk, **chosen, **job.search)
    _show_detector(folder, f"Fitted on {job.data.num_samples:,}", given["as_json"])


@options.command("calibrate runs/bert more.csv", "calibrate runs/bert more.csv --max-risk 0.01")
@options.folder
@options.data
@_guarantees
@options.running
def calibrate(folder: Path, data: Path, **given: Any) -> None:
    """Set the detector's guarantees anew, as after relabel.

    DATA is labelled, and neither the model nor fit has seen it. Options that are left out keep
    their values.
    """
    from layerknn.cli.jobs import open_job

    chosen = {name: given[name] for name in ("max_risk", "confidence_level", "coverage")}
    with open_job(folder, data, given, labelled=True) as job:
        if given["max_risk"] is None and described(folder)["detector"]["max_risk"] is None:
            refuse_given(given, ["confidence_level"], "without --max-risk")
        job.monitor.calibrate(job.data, **chosen, **job.search)
    _show_detector(folder, f"Calibrated on {job.data.num_samples:,}", given["as_json"])


@options.command("evaluate runs/bert test.csv")
@options.folder
@options.data
@click.option(
    "--max-risk",
    type=options.PROPORTION,
    metavar="R",
    help="The error rate for the coverage column.  [default: as fitted, or else 0.02]",
)
@options.running
def evaluate(folder: Path, data: Path, max_risk: float | None, **given: Any) -> None:
    """Compare the detector with softmax and other baselines.

    DATA is labelled, and neither the model nor fit has seen it.
    """
    from layerknn.cli.jobs import open_job

    with open_job(folder, data, given, labelled=True) as job:
        frame = job.monitor.evaluate(job.data, max_risk=max_risk, **job.search)
    facts = {**frame.attrs, "scores": list(writing.records([frame.reset_index()]))}
    scores = [
        {
            "score": row["score"],
            **{heading: row[metric] for metric, heading in _HEADINGS.items()},
            "AUROC - softmax": f"{row['auroc_diff_low']:+.3f} to {row['auroc_diff_high']:+.3f}",
        }
        for row in facts["scores"]
    ]
    layers = [
        {"layer": x["layer"], "AUROC alone": x["auroc_alone"], "gain over softmax": x["auroc_gain"]}
        for x in facts["layers"]
    ]
    output.show(
        facts,
        given["as_json"],
        f"The model gets {facts['errors']:,} of {facts['samples']:,} samples wrong.\n",
        output.table(scores),
        f"\nCoverage is the share accepted at {facts['max_risk']:.1%} errors. The last column is a "
        "95% interval.\nLower is better for AURC and ECE. --json gives more metrics.\n",
        output.table(layers),
    )


def _show_detector(folder: Path, done: str, as_json: bool) -> None:
    facts = described(folder)
    output.show(facts, as_json, f"{done} samples.", *sentences(facts)[1:])
