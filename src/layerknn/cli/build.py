"""`clean`, `layers` and `build`: from training data and its model to a run folder."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from layerknn.cli import options, output
from layerknn.cli.info import next_step, sentences
from layerknn.cli.output import note
from layerknn.core.errors import some
from layerknn.core.wording import in_bytes
from layerknn.data.settings import FileOptions, refuse_given
from layerknn.data.tables import writers

_OF_A_BUILD = "layers", "pool", "metric", "class_names", "batch_size", "encoder", "views", "output"


@options.command("layers timm:resnet18", "layers models:load_cnn train/ --pool flatten")
@click.argument("model")
@click.argument("data", type=options.EXISTING, required=False)
@options.pool
@options.output_name
@options.preprocessing
@options.reading
@options.as_json
def layers(model: str, data: Path | None, as_json: bool, **given: Any) -> None:
    """List a model's layers, and which of them build stores.

    MODEL is as for build. Shapes are those for the first sample of DATA, or else for a made-up one.
    """
    from layerknn.cli import jobs
    from layerknn.models import layer_list

    if data is None:
        refuse_given(given, FileOptions.__annotations__, "without DATA")
    files = jobs.files(data, given) if data else None
    choices = options.chosen(given, "pool", "output")
    listed, shape = layer_list.layers(model, files, jobs.model_options(given), **choices)
    if data is None:
        note(f"Shapes are for a made-up input of shape {shape}. Add DATA for a real one.")
    rows = [
        {
            "layer": layer.name,
            "shape": "×".join(map(str, layer.shape)),
            "pooling": layer.pooling,
            "values": layer.width,
            "bytes per sample": layer.bytes_per_sample,
            "default": layer.default,
        }
        for layer in listed
    ]
    chosen = [layer.bytes_per_sample for layer in listed if layer.default]
    total = f"\nThe {len(chosen)} default layers take {in_bytes(sum(chosen))} per sample."
    output.show(list(map(asdict, listed)), as_json, output.table(rows), total)


@options.command(
    "build ./my-bert train.csv --label-column category --out runs/bert",
    "build cnn.onnx train/ --mean 0.5 --std 0.25 --out runs/cnn",
    "build models:load_mlp train.npz --out runs/mlp",
    "build column:answer labelled.csv --encoder intfloat/e5-small-v2 --unseen --out runs/llm",
    "build none labelled.csv --encoder intfloat/e5-small-v2 --out runs/tickets",
)
@click.argument("model")
@options.data
@options.out_folder
@click.option(
    "--layers",
    type=options.names,
    metavar="A,B,...",
    help="The layers to store, by the names that layers lists.  [default: the main stages]",
)
@options.pool
@options.output_name
@click.option(
    "--metric",
    type=options.Metric(),
    help="The distance between activations: braycurtis, cosine, euclidean or manhattan.  "
    "[default: braycurtis]",
)
@click.option(
    "--class-names",
    type=options.class_names,
    metavar="A,B,...|FILE",
    help="The model's classes in its order. Its own names in another order get a warning.  "
    "[default: its own names]",
)
@click.option(
    "--task",
    type=click.Choice(["single", "multilabel", "entities"]),
    help="Whether an input has one class, several labels, or entities.  [default: as the model and "
    "the labels show]",
)
@click.option(
    "--thresholds",
    type=options.thresholds,
    metavar="P|P,P,...|NAME=P,...",
    help="From which probability a multi-label model gives a label.  [default: its own, or 0.5]",
)
@click.option(
    "--encoder",
    metavar="NAME",
    help="A second model whose vectors are stored too: a Hugging Face name or folder, timm:NAME or "
    "module:function.",
)
@click.option(
    "--views",
    type=options.names,
    metavar="A,B,...",
    help="Changes of each input whose predictions are evidence too: mirror.",
)
@click.option(
    "--unseen",
    is_flag=True,
    help="The model was not trained on DATA. Store it, and also fit the detector on it.",
)
@click.option(
    "--really-unseen",
    is_flag=True,
    default=None,
    help="With --unseen, go on though the model seems to know DATA by heart.",
)
@click.option(
    "--max-risk",
    type=options.PROPORTION,
    metavar="R",
    help="With --unseen, the highest error rate among accepted answers.  [default: 0.05]",
)
@click.option(
    "--segment",
    metavar="COLUMN",
    help="With --unseen, hold the budget for each value of this column, which is no feature.",
)
@click.option(
    "--answer",
    type=click.Choice(["model", "corrected"]),
    help="With --unseen, whose answers are accepted.  [default: corrected]",
)
@options.asking
@options.ask_cost
@click.option("--no-previews", is_flag=True, help="Keep no thumbnails or texts for the report.")
@options.preprocessing
@options.reading
@options.batch_size
@options.machine
@options.as_json
def build(
    model: str, data: Path, out: Path, unseen: bool, no_previews: bool, as_json: bool, **given: Any
) -> None:
    """Store a model's activations for its training data.

    MODEL is a Hugging Face name or folder, timm:NAME, an .onnx or .keras file, or module:function
    for any classifier. With column:NAME, the model's answers are in that column of the tables,
    and with columns:A,B,... its scores for several labels are in those.
    With none, there is no model: the labels and the encoder's vectors, or a table's features, are
    the classifier, and --unseen is implied.

    DATA is a folder of class folders, an .npz, or a CSV, TSV, Excel, JSON Lines or Parquet table
    of texts, paths of images or sounds, or features.

    The run remembers MODEL's name or absolute path. It holds no copy of the model, and refuses one
    with other weights. If a build is interrupted, the same command resumes it.

    A wrong preprocessing or order of the classes makes a model fail on its own training data. So a
    clearly wrong order is refused, and a warning says if the model gets most of DATA wrong.
    """
    output.aside(output.LOADING)
    from layerknn.cli import jobs
    from layerknn.core.outputs import NO_MODEL
    from layerknn.monitor.monitor import Monitor

    files = jobs.files(data, given)
    choices = options.chosen(given, *_OF_A_BUILD, "task")
    choices |= {"previews": not no_previews, "model_options": jobs.model_options(given)}
    choices["ask"] = jobs.second_model(given)
    # Without a model nothing was trained on DATA. On a cluster, only a plain build is possible.
    unseen = unseen or (model.lower() == NO_MODEL and given["scheduler"] is None)
    if unseen:
        refuse_given(given, ["scheduler"], "with --unseen, which works in this process")
        choices |= options.chosen(
            given, "max_risk", "answer", "segment", "ask_cost", "really_unseen", "threads"
        )
        monitor = Monitor.from_labelled(model, files, out, **choices)
    else:
        refuse_given(given, ["really_unseen"], "without --unseen")
        of_a_fit = "max_risk", "answer", "segment", "ask_cost"
        refuse_given(given, of_a_fit, "without --unseen (give it to fit)")
        with jobs.cluster(given["scheduler"]) as client:
            monitor = Monitor.build(model, files, out, client=client, **choices)
    if features := monitor.repository._feature_names:
        note(f"The model gets {len(features)} features: {some(features, 8)}.")
    facts = monitor.info()
    lines = sentences(facts) if unseen else sentences(facts)[:1]
    output.show(facts, as_json, *lines, *next_step(facts, out, given["ask"]))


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
@options.out_file(*writers.SUFFIXES, ".html", required=True)
@options.feature_columns
@options.bit_depth
@options.reading
@options.batch_size
@options.approximate
@click.option("--device", metavar="DEVICE", help="The device for the encoder, such as cuda.")
@options.as_json
def clean(data: Path, out: Path, as_json: bool, **given: Any) -> None:
    """Find wrong labels, duplicates and leaks, without a model.

    DATA is as for build. The table in --out has every sample, those with a problem first. A report
    that shows them is written beside it, under the same name with .html.
    """
    output.aside(output.LOADING)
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
