"""`assess` and `report`: the verdict on new inputs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from heapq import nlargest
from itertools import islice
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import click

from layerknn.cli import options, output
from layerknn.core.errors import Error, some, warn
from layerknn.core.wording import command, counted
from layerknn.data.tables import writers
from layerknn.journal.address import Address

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from layerknn.cli.jobs import Job
    from layerknn.core.classes import Classes
    from layerknn.data.side_data import SideData
    from layerknn.detector.assessment import Assessment
    from layerknn.run import Run
    from layerknn.status.history import DriftWatch

SHOWN = 10
_COLUMNS = (
    "id",
    "segment",
    "prediction",
    "confidence",
    "error_probability",
    "second_opinion",
    "ood_p_value",
)


@options.command(
    "assess runs/bert new.csv --out verdicts.csv --keep text",
    "assess runs/bert new.csv --out verdicts.csv --record",
    "assess runs/bert new.csv --record --segment customer --time created",
    "assess runs/ner new.conll --out verdicts.csv --parts spans.csv",
    "assess runs/cnn photos/ --json",
)
@options.folder
@options.data
@options.out_file(*writers.SUFFIXES)
@click.option(
    "--keep",
    multiple=True,
    metavar="COLUMN",
    help='Copy this column of DATA into the results, or with "all" every one. Can be repeated.',
)
@click.option(
    "--parts",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="For several tags or entities, also write a row for each tag or span, with its own "
    "probability.",
)
@click.option(
    "--record", is_flag=True, help="Write to the journal, and queue what a person should review."
)
@click.option(
    "--spot-check",
    type=lambda text: text if text == "auto" else click.FloatRange(0, 1)(text),
    metavar="P",
    help="With --record, also queue this share of all inputs at random. With auto, a few while "
    "all is calm, and more after a surprise.  [default: auto]",
)
@click.option(
    "--segment",
    metavar="COLUMN",
    help="The column that says what each input belongs to, such as a customer.  "
    "[default: the one that the run was fitted by]",
)
@click.option("--segment-name", metavar="NAME", help="One segment for all of DATA.")
@click.option(
    "--time",
    metavar="COLUMN|TIME",
    help="With --record, when the inputs arose: a column, or one time for all.  [default: now]",
)
@options.journal
@options.running
def assess(
    folder: Path,
    data: Path,
    out: Path | None,
    keep: tuple[str, ...],
    parts: Path | None,
    record: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Tell which of the model's predictions to distrust.

    DATA needs no labels, and may be a flat folder of images. Without --out, a terminal shows the
    most doubtful predictions, a pipe gets every row as CSV, and --json prints them as an array.
    With --out, a summary is printed. A warning says if the inputs have drifted.

    \b
    The columns are those of Assessment.to_frame in Python. The main ones are:
      id                        the sample's id, or else its position from 0
      answer                    the class that accepted vouches for
      accepted                  whether the answer is within the budgets
      needs_review              whether a person should see the input
      answer_error_probability  the probability that the answer is wrong
      problem                   why the row could not be judged, if so
      record                    with --record, its number in the journal

    Classes are indices, or -2 in a row that could not be judged. Any names stand beside them, as in
    answer_name and prediction_set_names. In CSV, sets, tags and entities are JSON lists, and the
    names of the last two read like "bug; ui" and "PER: Anna Berg".
    """
    from layerknn.cli.jobs import open_job
    from layerknn.core.tasks import SINGLE
    from layerknn.status.history import DriftWatch

    if not record:
        options.refuse(options.chosen(given, "spot_check", "journal", "time"), "needs --record")
    if given["segment"] and given["segment_name"]:
        raise click.UsageError("Give either --segment or --segment-name.")
    if out and out.exists() and out.samefile(data):
        raise Error(f"The results would overwrite {data}. Choose another file for --out.")
    if parts:
        _check_parts(parts, data, out)
    tally = _Totals()
    with open_job(folder, data, given, labelled=False) as job, TemporaryDirectory() as scratch:
        classes = job.monitor.repository._classes
        if parts and classes.task == SINGLE:
            raise Error("--parts is for a run with several tags or entities. Leave it out.")
        cells = job.data.samples.columns(None if keep == ("all",) else keep) if keep else None
        rate = options.chosen(given, "spot_check")
        side_data = _side_data(job, given)
        results = job.monitor.stream(
            job.data,
            record=record,
            **rate,
            segment=side_data.segments,
            time=side_data.times,
            **job.search,
        )
        assert job.monitor.detector is not None, "The stream has refused a run without one."
        names = job.monitor.repository.class_names
        watch = DriftWatch(job.monitor.detector, job.monitor._state.journal, names)
        held = _WaitingParts(Path(scratch))
        results = map(held.add, results) if parts else results
        frames = map(tally.add, _frames(results, classes, watch, side_data.segments))
        free = output.deliver(_beside(frames, cells) if cells else frames, out, as_json)
        if parts:
            writers.write(held, parts)
    drift = watch.warning()
    unjudged = tally.unjudged and (
        f"{counted(tally.unjudged, 'input')} could not be judged, and must go to a person. The "
        'column "problem" says why.'
    )
    notes = [note for note in (unjudged, drift) if note]
    for note in notes if as_json or not free else ():
        warn(note)
    if not free:
        return
    accepted = f", and {tally.accepted:,} are accepted"
    accepted += f", {tally.corrected:,} of them with a corrected answer" * bool(tally.corrected)
    output.show(
        {
            "out": str(out),
            "samples": tally.samples,
            "expected_errors": tally.errors,
            "accepted": tally.accepted,
            "unjudged": tally.unjudged,
            "drift": drift is not None,
            **({} if tally.asked is None else {"asked": tally.asked}),
        },
        as_json,
        f"Of {tally.samples:,} predictions, about {tally.errors:,.0f} may be wrong{accepted}.",
        *([f"The second model was asked about {tally.asked:,}."] if tally.asked else []),
        *notes,
        *(["The most doubtful:\n", output.table(tally.worst)] if tally.worst else []),
        f"\nEvery row is in {out}." if out else "\nFor every row, add --out FILE.",
        *([f"Every tag or span is in {parts}."] if parts else []),
        *(_next_step(job.monitor, folder, given["journal"]) if record else []),
    )


def _check_parts(parts: Path, *others: Path | None) -> None:
    if parts.suffix.lower() not in writers.SUFFIXES or not parts.parent.is_dir():
        raise Error(
            f"--parts needs a file in a folder that exists, ending in {some(writers.SUFFIXES)}."
        )
    if parts.resolve() in [other.resolve() for other in others if other]:
        raise Error(f"{parts} is in use for DATA or --out. Choose another file for --parts.")


@dataclass
class _WaitingParts:
    """The parts of results that stream by. They wait in a `folder`, since they may be many."""

    folder: Path
    count: int = 0

    def add(self, result: "Assessment") -> "Assessment":
        result.parts().reset_index().to_parquet(self.folder / str(self.count))
        self.count += 1
        return result

    def __iter__(self) -> Iterator["pd.DataFrame"]:
        import pandas as pd

        return (pd.read_parquet(self.folder / str(number)) for number in range(self.count))


def _side_data(job: "Job", given: Mapping[str, Any]) -> "SideData":
    """A flag says whether it takes a column, so that a mistyped one never becomes a segment."""
    from layerknn.data.side_data import Column, SideSource

    files, name = job.data.samples, given["segment_name"]
    segment = Column(given["segment"]) if given["segment"] else name and [name] * files.count
    side_source = SideSource(segment or None, given["time"] or None)
    return job.monitor._pipeline(job.monitor._state).completed(side_source).of_files(files)


def _next_step(run: "Run", folder: Path, journal: Address | None) -> list[str]:
    try:
        left = run.journal_info()["open"]
    except Error:  # The verdicts are out, so a missing hint is no reason to fail.
        return []
    step = f"To answer the queue's {counted(left, 'open item')}, run: "
    return [step + command("review", folder, journal=journal) if left else "The queue is empty."]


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

    Labels are used if every sample of DATA has one that the model knows, and if the samples count
    as they would for evaluate.
    """
    from layerknn.cli.jobs import open_job

    with open_job(folder, data, given, labelled=None) as job:
        job.monitor.report(job.data, out, previews=not no_previews, **job.search)
    output.show({"out": str(out), "samples": job.data.num_samples}, as_json, f"Wrote {out}.")


def _frames(
    results: Iterable["Assessment"],
    classes: "Classes",
    watch: "DriftWatch",
    segments: "np.ndarray",
) -> Iterator["pd.DataFrame"]:
    """`Assessment.to_frame` block by block, with the ids, any segments and the classes' names."""
    segmented, start = any(segments), 0
    for result in results:
        watch.add(result)
        frame = result.to_frame().reset_index(names="id")
        if segmented:
            frame.insert(1, "segment", segments[start : (start := start + len(frame))])
        _name_classes(frame, result, classes)
        yield frame


def _beside(
    frames: Iterable["pd.DataFrame"], cells: Iterator[dict[str, str]]
) -> Iterator["pd.DataFrame"]:
    """The data's own columns go after the id. One that has a result's name gets `input_` first."""
    for frame in frames:
        rows, place = list(islice(cells, len(frame))), 1
        for name in rows[0] if rows else ():
            if name != "id":
                free = name
                while free in frame or (free != name and free in rows[0]):
                    free = f"input_{free}"
                frame.insert(place, free, [row[name] for row in rows])
                place += 1
        yield frame


def _name_classes(frame: "pd.DataFrame", result: "Assessment", classes: "Classes") -> None:
    from layerknn.core.tasks import SINGLE, task_of

    def beside(column: str, suffix: str, values: list[Any]) -> None:
        frame.insert(list(frame).index(column) + 1, column + suffix, values)

    if classes.task != SINGLE:
        texts = [None] * len(result) if result._texts is None else result._texts
        for column, labels in result._answers._asdict().items():
            beside(column, "_name", list(map(task_of(classes).cell, labels, texts)))
    if classes.task != SINGLE or not (names := classes.names):
        return
    for column in ("prediction", "second_opinion", "answer"):
        beside(column, "_name", [names[index] if index >= 0 else "" for index in frame[column]])
    if "prediction_set" in frame:
        beside(
            "prediction_set", "_names", [[names[i] for i in row] for row in frame["prediction_set"]]
        )


@dataclass
class _Totals:
    """Sums up frames as they stream by."""

    samples: int = 0
    errors: float = 0.0
    accepted: int = 0
    corrected: int = 0
    unjudged: int = 0
    asked: int | None = None
    worst: list[dict[str, Any]] = field(default_factory=list)

    def add(self, frame: "pd.DataFrame") -> "pd.DataFrame":
        self.samples += len(frame)
        self.errors += float(frame["error_probability"].sum())
        self.accepted += int(frame["accepted"].sum())
        self.corrected += int(frame["accepted"][frame["answer"] != frame["prediction"]].sum())
        self.unjudged += int((frame["problem"] != "").sum())
        if "asked" in frame:
            self.asked = (self.asked or 0) + int(frame["asked"].sum())
        judged = frame[frame["problem"] == ""]
        rows = [
            {name: row.get(f"{name}_name", row[name]) for name in _COLUMNS if name in row}
            for row in writers.records([judged.nlargest(SHOWN, "error_probability")])
        ]
        self.worst = nlargest(SHOWN, self.worst + rows, itemgetter("error_probability"))
        return frame
