"""`assess` and `report`: the verdict on new inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerknn.cli import options, output
from layerknn.errors import Error
from layerknn.loading import writing

if TYPE_CHECKING:
    import pandas as pd

    from layerknn.cli.jobs import Job

SHOWN = 10


@options.command("assess runs/bert new.csv --out verdicts.csv", "assess runs/cnn photos/ --json")
@options.folder
@options.data
@options.out_file(*writing.SUFFIXES)
@options.running
def assess(folder: Path, data: Path, out: Path | None, as_json: bool, **given: Any) -> None:
    """Tell which of the model's predictions to distrust.

    DATA needs no labels, and may be a flat folder of images. Without --out, a terminal shows the
    most doubtful predictions, and a pipe gets every row as CSV.
    """
    from layerknn.cli.jobs import open_job

    if out and out.exists() and out.samefile(data):
        raise Error(f"The results would overwrite {data}. Choose another file for --out.")
    tally = _Tally()
    with open_job(folder, data, given, labelled=False) as job:
        if not output.deliver(map(tally.add, _assessed(job)), out, as_json):
            return
    accepted = "" if tally.accepted is None else f", and {tally.accepted:,} are accepted"
    output.show(
        {
            "out": str(out),
            "samples": tally.samples,
            "expected_errors": tally.errors,
            "accepted": tally.accepted,
        },
        as_json,
        f"Of {tally.samples:,} predictions, about {tally.errors:,.0f} may be wrong{accepted}.",
        "The most doubtful:\n",
        output.table(tally.worst),
        f"\nEvery row is in {out}." if out else "\nFor every row, add --out FILE.",
    )


@options.command("report runs/bert new.csv --out report.html")
@options.folder
@options.data
@options.out_file(".html", ".htm", required=True)
@click.option("--no-previews", is_flag=True, help="Show no images or texts.")
@options.running
def report(
    folder: Path, data: Path, out: Path, no_previews: bool, as_json: bool, **given: Any
) -> None:
    """Write a page of doubtful predictions and their evidence.

    Labels are used if DATA has them.
    """
    from layerknn.cli.jobs import open_job

    with open_job(folder, data, given, labelled=None) as job:
        job.monitor.report(job.data, out, previews=not no_previews, **job.search)
    output.show({"out": str(out), "samples": job.data.num_samples}, as_json, f"Wrote {out}.")


def _assessed(job: "Job") -> Iterator["pd.DataFrame"]:
    """`Assessment.to_frame` block by block, with the ids and the classes' names."""
    names = job.monitor.repository.class_names
    for result in job.monitor.stream(job.data, **job.search):
        frame = result.to_frame().reset_index(names="id")
        if names:
            _name_classes(frame, names)
        yield frame


def _name_classes(frame: "pd.DataFrame", names: Sequence[str]) -> None:
    def beside(column: str, suffix: str, values: list[Any]) -> None:
        frame.insert(list(frame).index(column) + 1, column + suffix, values)

    for column in ("prediction", "second_opinion"):
        beside(column, "_name", [names[index] for index in frame[column]])
    if "prediction_set" in frame:
        beside(
            "prediction_set", "_names", [[names[i] for i in row] for row in frame["prediction_set"]]
        )


@dataclass
class _Tally:
    """Sums up frames as they stream by."""

    samples: int = 0
    errors: float = 0.0
    accepted: int | None = None
    worst: list[dict[str, Any]] = field(default_factory=list)

    def add(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        self.samples += len(frame)
        self.errors += float(frame["error_probability"].sum())
        if "accepted" in frame:
            self.accepted = (self.accepted or 0) + int(frame["accepted"].sum())
        shown = (
            "id",
            "prediction",
            "confidence",
            "error_probability",
            "second_opinion",
            "ood_p_value",
        )
        rows = [
            {name: row.get(f"{name}_name", row[name]) for name in shown}
            for row in writing.records([frame.nlargest(SHOWN, "error_probability")])
        ]
        self.worst = nlargest(SHOWN, self.worst + rows, itemgetter("error_probability"))
        return frame
