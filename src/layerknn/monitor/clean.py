"""Cleans one file or folder, from reading it to writing the table and the report."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from layerknn.audit import findings, table
from layerknn.audit.dataset import Reader
from layerknn.core import checks
from layerknn.core.errors import Error, warn
from layerknn.core.files import replacing
from layerknn.data import labels
from layerknn.data.records import Samples
from layerknn.data.settings import Reading, Settings
from layerknn.data.sources import open_samples, settings_like
from layerknn.data.tables import writing
from layerknn.models import encoders, specs
from layerknn.web import findings as page

_SURFACES = {"text": "letters", "image": "pixels", "audio": "spectra"}


def clean(
    data: Path, against: Path | None, out: Path, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Writes a table and a report under the name `out`, and returns their paths and some counts.

    `options` holds fields of `Reading`, `bit_depth`, `encoder`, `device`, `batch_size` and
    `approximate`. Of an `out` that ends in .html, there is only the report.
    """
    report = out if out.suffix.lower() == ".html" else out.with_suffix(".html")
    if out.exists() and any(out.samefile(given) for given in (data, against) if given):
        raise Error(f"{out} is the data itself. Choose another name for --out.")
    with _opened(data, against, options) as (samples, others, settings):
        indices, names = _labels(samples)
        encoder = None
        if options["encoder"]:
            encoder = encoders.load(specs.encoder(options["encoder"]), options["device"])
        elif samples.kind in _SURFACES and names:
            warn(
                f"Without --encoder, samples are compared by their {_SURFACES[samples.kind]} "
                "alone. That finds duplicates, but it tells wrong labels poorly."
            )
        reader = Reader(samples, settings, encoder, options["batch_size"])
        surface_only = samples.kind == "text"
        # Beside the output, since the system's temporary folder may be in memory.
        with tempfile.TemporaryDirectory(
            prefix=".layerknn-", dir=out.parent, ignore_cleanup_errors=True
        ) as scratch:
            found = findings.find(
                reader.blocks(samples, encoded=bool(names) or not surface_only),
                indices,
                reader.blocks(others, encoded=not surface_only) if others else (),
                Path(scratch),
                options["approximate"],
                surface_only,
            )
        described = table.described(others) if others else None
        has = table.problems(found)
        frame = table.table(table.described(samples), found, has, names, described)
        counts = _counts(found, has, others)
        html = page.render(reader, samples, others, frame, found, has, counts)
    if out != report:
        writing.write([frame], out)
    with replacing(report) as temporary:
        temporary.write_text(html, "utf-8", errors="replace")
    return counts | {"out": str(out), "report": str(report)}


@contextmanager
def _opened(
    data: Path, against: Path | None, options: Mapping[str, Any]
) -> Iterator[tuple[Samples, Samples | None, Settings]]:
    """Both are read through first, so that a broken row is refused before the slow work."""

    def picked(kind: type) -> dict[str, Any]:
        return {x.name: options[x.name] for x in fields(kind) if x.name in options}

    settings, others = Settings(**picked(Settings)), None
    with ExitStack() as stack:
        reading = Reading(settings, **picked(Reading), mixed=True)
        samples = stack.enter_context(open_samples(data, reading, None, None))
        if against is not None:
            like = settings_like(samples, settings)
            reading = Reading(like, mixed=True)
            if against.suffix.lower() == data.suffix.lower():
                reading = replace(reading, encoding=options["encoding"])
            others = stack.enter_context(open_samples(against, reading, like.input_kind, False))
            if others.kind != samples.kind:
                raise Error(f"{data} is {samples.kind} data, but {against} is {others.kind} data.")
        yield samples, others, settings


def _labels(samples: Samples) -> tuple[np.ndarray | None, list[str]]:
    """Each sample's class index, and the classes as they are first spelt."""
    if not samples.labels:
        warn(
            f"The labels of {samples.path} are not checked, since not every sample has one. If "
            "they are in a column with another name, see --label-column."
        )
        return None, []
    classes = labels.as_they_are(samples.labels)
    names = {found: label for label, found in reversed(classes.items())}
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
        "flagged": None if found.audit is None else int(has[table.WRONG].sum()),
        "duplicate_groups": int(groups.max()) + 1,
        "exact_duplicates": int(has[table.EXACT].sum()),
        "near_duplicates": int(has[table.NEAR].sum()),
        "conflicting_groups": groups[has[table.CONFLICT]].nunique(),
        "leaks": len(found.leaks) if others else None,
        "repeated_in_other": len(repeated) if others else None,
    }
