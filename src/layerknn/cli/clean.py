"""`clean`: checks a data set before there is a model."""

from pathlib import Path
from typing import Any

import click

from layerknn.cli import options, output
from layerknn.data.tables import writing


@options.command(
    "clean train.csv --encoder sentence-transformers/all-MiniLM-L6-v2 --out findings.csv",
    "clean train/ --encoder facebook/dinov2-small --against test/ --out findings.xlsx",
)
@options.data
@click.option(
    "--encoder",
    metavar="NAME",
    help="The model that compares samples: a Hugging Face name or folder, timm:NAME or "
    "module:function. A table of features needs none.",
)
@click.option(
    "--against",
    type=options.EXISTING,
    metavar="DATA",
    help="A test set. The samples that it repeats are leaks.",
)
@options.out_file(*writing.SUFFIXES, ".html", required=True)
@options.feature_columns
@options.bit_depth
@options.reading
@options.batch_size
@click.option("--approximate", is_flag=True, help="Search faster but not exactly.")
@click.option("--device", metavar="DEVICE", help="The device for the encoder, such as cuda.")
@options.as_json
def clean(data: Path, out: Path, as_json: bool, **given: Any) -> None:
    """Find wrong labels, duplicates and leaks in data, without a model.

    DATA is as for build. The table in --out has every sample, those with a problem first. A report
    that shows them is written beside it, under the same name with .html.
    """
    from layerknn.cli import jobs
    from layerknn.monitor.clean import clean as find

    choices = options.chosen(given, "encoder", "against", "approximate", "batch_size", "device")
    result = find(jobs.files(data, given), out, **choices)
    found = result.counts
    lines = {
        "Samples": found["samples"],
        "Likely wrong labels": found["flagged"],
        "Exact duplicates": found["exact_duplicates"],
        "Near duplicates": found["near_duplicates"],
        "Groups of duplicates": found["duplicate_groups"],
        "Groups with conflicting labels": found["conflicting_groups"] or None,
        "Samples that leak": found["leaks"],
        "Test samples that they repeat": found["repeated_in_other"],
    }
    counts = (f"{name}: {count:,}" for name, count in lines.items() if count is not None)
    files = {"out": str(out), "report": str(result.report)}
    written = " and ".join(dict.fromkeys(files.values()))
    output.show(found | files, as_json, *counts, f"Wrote {written}.")
