"""`fit`, `calibrate` and `evaluate`: the commands that take labelled held-out data."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerknn.cli import options, output
from layerknn.cli.info import described, next_step, sentences
from layerknn.core.errors import Error
from layerknn.core.wording import flag
from layerknn.data.settings import refuse_given
from layerknn.data.tables import writers

if TYPE_CHECKING:
    from layerknn.cli.jobs import Job
    from layerknn.core.classes import Classes

_CLASS_BUDGETS = ("class_risk", "class_miss")
_GUARANTEES = ("max_risk", "confidence_level", "coverage", "answer", "coverage_by_class")

_guarantees = options.group(
    click.option(
        "--max-risk",
        type=options.PROPORTION,
        metavar="R",
        help="The highest error rate to allow among accepted answers, such as 0.02.",
    ),
    click.option(
        "--answer",
        type=click.Choice(["model", "corrected"]),
        help="Accept the model's predictions, or the detector's second opinion.  [default: model]",
    ),
    click.option(
        "--class-risk",
        multiple=True,
        metavar="CLASS=R",
        help="The highest error rate among accepted answers of a class, such as fraud=0.01. Repeat "
        "it for more classes. With A,B=R they share one budget, and none removes all.",
    ),
    click.option(
        "--class-miss",
        multiple=True,
        metavar="CLASS=R",
        help="The highest share of a class's true members that are accepted without it. It is "
        "written like --class-risk.",
    ),
    click.option(
        "--segment",
        metavar="COLUMN",
        help="Hold the budgets for each value of this column, such as each customer. With none, "
        "one budget is for all again.",
    ),
    click.option(
        "--confidence-level",
        type=options.PROPORTION,
        metavar="P",
        help="The probability that all budgets are kept.  [default: 0.9]",
    ),
    click.option(
        "--coverage",
        type=options.PROPORTION,
        metavar="P",
        help="Give prediction sets that hold the true class this often, such as 0.95.",
    ),
    click.option(
        "--coverage-by-class/--coverage-overall",
        default=None,
        help="Whether --coverage holds for each true class.  [default: overall]",
    ),
    options.ask_cost,
)
_HEADINGS = {
    "auroc": "AUROC",
    "aupr_minus": "AUPR-",
    "aurc": "AURC",
    "coverage_at_risk": "coverage",
    "calibration_error": "ECE",
}


@options.command(
    "fit runs/bert heldout.csv --max-risk 0.02 --coverage 0.95",
    "fit runs/bert heldout.csv --max-risk 0.05 --segment customer",
    "fit runs/bert heldout.csv --max-risk 0.05 --ask chat:qwen3 --ask-url http://localhost:8000/v1",
    "fit runs/bert heldout.csv --max-risk 0.03 --answer corrected --class-miss fraud=0.05",
)
@options.folder
@options.data
@_guarantees
@click.option(
    "-k",
    "--k",
    type=click.IntRange(1),
    metavar="N",
    help="Neighbours per layer.  [default: 20]",
)
@click.option(
    "--method",
    type=click.Choice(["evidence", "paper"]),
    help="The detector: one that weighs all evidence, or the paper's regression.  "
    "[default: evidence]",
)
@click.option(
    "--output-kind",
    type=click.Choice(["auto", "logits", "probabilities"]),
    help="What the model returns.  [default: auto]",
)
@options.running
def fit(folder: Path, data: Path, **given: Any) -> None:
    """Learn the detector from labelled held-out data.

    The model must not have been trained on DATA. 500 samples do well, and a guarantee needs more.
    """
    from layerknn.cli.jobs import open_job

    chosen = _chosen_guarantees(folder, given, earlier={})
    chosen |= options.chosen(given, "k", "method", "output_kind")
    with open_job(folder, data, given, labelled=True, fitted=False) as job:
        job.monitor.fit(job.data, **chosen, **job.search)
    _show_detector(job, folder, given)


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

    chosen = _chosen_guarantees(folder, given, earlier=described(folder)["detector"] or {})
    with open_job(folder, data, given, labelled=True) as job:
        job.monitor.calibrate(job.data, **chosen, **job.search)
    _show_detector(job, folder, given)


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
    facts = {**frame.attrs, "scores": list(writers.records([frame.reset_index()]))}
    difference, gain = f"AUROC - {facts['against']}", f"gain over {facts['against']}"
    scores = [
        {
            "score": row["score"],
            **{heading: row[metric] for metric, heading in _HEADINGS.items()},
            difference: f"{row['auroc_diff_low']:+.3f} to {row['auroc_diff_high']:+.3f}",
        }
        for row in facts["scores"]
    ]
    layers = [
        {"layer": x["layer"], "AUROC alone": x["auroc_alone"], gain: x["auroc_gain"]}
        for x in facts["layers"]
    ]
    sources = [
        {
            "evidence": x["source"] if x["auroc_gain"] is None else f"+ {x['source']}",
            "AUROC": x["auroc"],
            "gain": x["auroc_gain"],
            "coverage": x["coverage_at_risk"],
            "ms per input": x["seconds_per_input"] and 1_000 * x["seconds_per_input"],
        }
        for x in facts["sources"]
    ]
    output.show(
        facts,
        given["as_json"],
        f"The model gets {facts['errors']:,} of {facts['samples']:,} samples wrong.\n",
        output.table(scores),
        f"\nCoverage is the share accepted at {facts['max_risk']:.1%} errors. The last column is a "
        "95% interval.\nLower is better for AURC and ECE. --json gives more metrics.\n",
        *([output.table(layers)] if layers else []),
        *(
            ["\nEach source of evidence joins those above it.\n", output.table(sources)]
            if sources
            else []
        ),
    )


def _chosen_guarantees(
    folder: Path, given: dict[str, Any], earlier: dict[str, Any]
) -> dict[str, Any]:
    """The guarantees in `given` as Python's arguments. `earlier` are the detector's own."""
    from layerknn.repository import Repository

    chosen = options.chosen(given, *_GUARANTEES, "ask_cost")
    if segment := given["segment"]:
        chosen["segment"] = segment.lower() != "none" and segment
    for name in _CLASS_BUDGETS:
        if given[name]:
            classes = Repository.open(folder)._classes
            chosen[name] = class_budgets(given[name], classes, flag(name))
    if not any(
        (earlier | chosen).get(x) for x in ("max_risk", "coverage_by_class", *_CLASS_BUDGETS)
    ):
        refuse_given(given, ["confidence_level"], "without --max-risk")
    return chosen


def _show_detector(job: "Job", folder: Path, given: dict[str, Any]) -> None:
    facts = job.monitor.info()
    lines = [f"Read {job.data.num_samples:,} samples.", *sentences(facts)[1:]]
    output.show(facts, given["as_json"], *lines, *next_step(facts, folder, given["ask"]))


def class_budgets(texts: Sequence[str], classes: "Classes", option: str) -> dict[Any, float]:
    """Reads `fraud=0.01`, or `A,B=0.05` for a shared budget, as tuples of labels with their limit.

    The word "none" gives no budget.
    """
    if [text.lower() for text in texts] == ["none"]:
        return {}
    budgets: dict[Any, float] = {}
    for text in texts:
        named, _, limit = text.rpartition("=")
        # A name may itself hold a comma.
        key = (named,) if classes.parse(named) is not None else tuple(named.split(","))
        stray = any("=" in word and classes.parse(word) is None for word in key)
        try:
            if not named or key in budgets or stray:
                raise ValueError
            budgets[key] = float(limit)
        except ValueError:
            raise Error(
                f'{option} takes CLASS=R, such as fraud=0.01, once for each class, not "{text}".'
            ) from None
    return budgets
