"""Cleans one file or folder, from reading it to writing the table and the report."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerknn.audit import findings
from layerknn.audit.dataset import Reader
from layerknn.core import checks
from layerknn.core.errors import ArgumentError, Either, Error, Option, some, warn
from layerknn.core.files import replacing
from layerknn.data import labels
from layerknn.data.files import FileBatches, Files
from layerknn.data.records import Intake, Samples
from layerknn.data.settings import Settings
from layerknn.data.sources import settings_like
from layerknn.data.streams import BATCH_SIZE
from layerknn.data.tables import writers
from layerknn.models import encoders, specs
from layerknn.web import findings as page

_SURFACES = {"text": "letters", "image": "pixels", "audio": "spectra"}
_PathLike = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class CleanResult:
    """What `clean` found.

    Attributes:
        table: A row for each sample, those with a problem first, indexed by position in the data.
            It has the `id` or else the position, the `row` and any `file` of a table, the `text`,
            `path` or `features`, and the `problem`. `label`, `suggested_label`, `suspicion` and
            `flagged` are as for `audit_labels`. The duplicates of one group share a
            `duplicate_group`, of which 0 is the largest. `leaks_into` has the ids of the first 20
            test samples that repeat this one.
        counts: How many samples have each problem. None for one that was not looked for.
        report: The page that shows the samples, if one was written.
    """

    table: pd.DataFrame
    counts: dict[str, int | None]
    report: Path | None


def clean(
    data: Files | _PathLike,
    out: _PathLike | None = None,
    *,
    encoder: Any = None,
    against: Files | _PathLike | None = None,
    approximate: bool = False,
    batch_size: int = BATCH_SIZE,
    device: Any = None,
) -> CleanResult:
    """Finds wrong labels, duplicates and leaks in data files, without a model.

    Args:
        data: A file or folder, or `Files` to say how it is read.
        out: Where to write the table. A report is written beside it, under the same name with
            .html. Of a name that ends in .html, there is only the report.
        encoder: What compares samples, as for `Monitor.build`. A table of features needs none.
        against: A test set. The samples that it repeats are leaks.
        approximate: Whether to search faster but not exactly.
        batch_size: Samples per pass through the encoder.
        device: The torch device for a named encoder.

    Returns:
        A `CleanResult`.
    """
    files = data if isinstance(data, Files) else Files(data)
    test = against if isinstance(against, Files | None) else Files(against)
    target = None if out is None else _destination(out, [files, *filter(None, [test])])
    # Both are read through first, so that a broken row is refused before the slow work.
    size = checks.whole_number(batch_size, "batch_size")
    batches = files._read(Settings(), Intake(), None, size)
    samples, others = batches.samples, _read_like(test, batches, files) if test else None
    indices, names = _labels(samples)
    if encoder is not None:
        encoder = encoders.load(specs.encoder(encoder), device)
    elif samples.kind in _SURFACES and names:
        warn(
            "Without ",
            Either("an encoder", "--encoder"),
            f", samples are compared by their {_SURFACES[samples.kind]} alone. That finds "
            "duplicates, but it tells wrong labels poorly.",
        )
    reader, surface_only = Reader(batches, encoder), samples.kind == "text"
    # Beside the output, since the system's temporary folder may be in memory.
    with tempfile.TemporaryDirectory(
        prefix=".layerknn-", dir=target and target.parent, ignore_cleanup_errors=True
    ) as scratch:
        found = findings.find(
            reader.blocks(samples, encoded=bool(names) or not surface_only),
            indices,
            reader.blocks(others, encoded=not surface_only) if others else (),
            Path(scratch),
            approximate,
            surface_only,
        )
    has, described = findings.problems(found), findings.described(others) if others else None
    frame = findings.table(findings.described(samples), found, has, names, described)
    counts = _counts(found, has, others)
    if target is None:
        return CleanResult(frame, counts, None)
    html = page.render(reader, samples, others, frame, found, has, counts)
    report = target if target.suffix.lower() == ".html" else target.with_suffix(".html")
    if target != report:
        writers.write([frame], target)
    with replacing(report) as temporary:
        temporary.write_text(html, "utf-8", errors="replace")
    return CleanResult(frame, counts, report)


def _destination(out: _PathLike, inputs: list[Files]) -> Path:
    path, endings = Path(out).expanduser(), (*writers.SUFFIXES, ".html")
    if path.suffix.lower() not in endings or not path.parent.is_dir():
        raise ArgumentError(f"{path} must be in an existing folder, and end in {some(endings, 9)}.")
    given = (Path(files.path).expanduser() for files in inputs)
    if path.exists() and any(x.exists() and path.samefile(x) for x in given):
        raise Error(f"{path} is the data itself. Choose another name for ", Option("out"), ".")
    return path


def _read_like(test: Files, batches: FileBatches, files: Files) -> Samples:
    """The test set, with the columns of the data and, in the same format, its encoding."""
    if Path(test.path).suffix.lower() == Path(files.path).suffix.lower():
        test = replace(test, encoding=test.encoding or files.encoding)
    samples = batches.samples
    like = settings_like(samples, batches.settings)
    others = test._read(like, Intake(schema=samples.schema), False, batches.batch_size).samples
    if others.kind != samples.kind:
        raise Error(f"{files.path} is {samples.kind} data, but {test.path} is {others.kind} data.")
    return others


def _labels(samples: Samples) -> tuple[np.ndarray | None, list[str]]:
    """Each sample's class index, and the classes as they are first spelt."""
    if not samples.labels:
        warn(
            f"The labels of {samples.path} are not checked, since not every sample has one. If "
            "they are in a column with another name, see ",
            Either("label_column.", "--label-column."),
        )
        return None, []
    classes = labels.as_they_are(samples.labels)
    names = {found: str(label) for label, found in reversed(classes.items())}
    if len(names) > checks.MAX_CLASSES:
        raise Error(f"{samples.path} has over {checks.MAX_CLASSES:,} different labels.")
    index = {found: number for number, found in enumerate(names)}
    indices = [index[classes[sample.label or ""]] for sample in samples.read()]
    return np.array(indices), list(names.values())


def _counts(found: findings.Findings, has: pd.DataFrame, others: Samples | None) -> dict[str, Any]:
    groups = pd.Series(found.groups)
    repeated = {other for positions in found.leaks.values() for other in positions}
    return {
        "samples": len(has),
        "flagged": None if found.audit is None else int(has[findings.WRONG].sum()),
        "duplicate_groups": int(groups.max()) + 1,
        "exact_duplicates": int(has[findings.EXACT].sum()),
        "near_duplicates": int(has[findings.NEAR].sum()),
        "conflicting_groups": groups[has[findings.CONFLICT]].nunique(),
        "leaks": len(found.leaks) if others else None,
        "repeated_in_other": len(repeated) if others else None,
    }
