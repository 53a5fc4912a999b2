"""`layers` and `build`: from a model and its training data to a run folder."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from layerknn.cli import options, output
from layerknn.cli.info import described, sentences
from layerknn.cli.messages import note
from layerknn.core.errors import Error, some
from layerknn.core.wording import command, in_bytes
from layerknn.data.settings import refuse_given

NEIGHBOURS = 20


@options.command("layers timm:resnet18", "layers models:load_cnn train/ --pool flatten")
@click.argument("model")
@click.argument("data", type=options.EXISTING, required=False)
@options.pool
@options.output_name
@options.preprocessing
@options.reading
@options.as_json
def layers(data: Path | None, pool: str, scores: str | None, as_json: bool, **given: Any) -> None:
    """List a model's layers, and which of them build stores.

    Shapes are those for the first sample of DATA, or else for a made-up one.
    """
    from layerknn.data.sources import OPTIONS, open_samples
    from layerknn.models.listing import layers_without_data
    from layerknn.models.networks.capturer import list_layers
    from layerknn.models.specs import Other
    from layerknn.monitor import from_files

    loaded, reading = from_files.load(given)
    if isinstance(loaded, Other):
        raise Error("Only a neural network has layers to list. Build this model with --encoder.")
    if data is None:
        refuse_given(given, OPTIONS, "without DATA")
        listed, shape = layers_without_data(loaded, reading.settings, pool, scores)
        note(f"Shapes are for a made-up input of shape {shape}. Add DATA for a real one.")
    else:
        with open_samples(data, reading, loaded.takes, labelled=False) as samples:
            batches, _ = from_files.first_batches(loaded, reading.settings, samples, 1, pool)
            listed = list_layers(loaded.model, batches, pool, scores)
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
)
@click.argument("model")
@options.data
@options.out_folder
@click.option(
    "--layers",
    type=options.names,
    metavar="A,B,...",
    help="The layers to store.  [default: the main stages]",
)
@options.pool
@options.output_name
@click.option(
    "--metric",
    type=options.Metric(),
    default="braycurtis",
    show_default=True,
    help="The distance between activations, such as cosine or euclidean.",
)
@click.option(
    "--class-names",
    type=options.class_names,
    metavar="A,B,...|FILE",
    help="The model's classes in its order.  [default: its own names]",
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
    "--max-risk",
    type=options.PROPORTION,
    metavar="R",
    help="With --unseen, the highest error rate among accepted answers.  [default: 0.05]",
)
@click.option(
    "--answer",
    type=click.Choice(["model", "corrected"]),
    help="With --unseen, whose answers are accepted.  [default: corrected]",
)
@click.option("--no-previews", is_flag=True, help="Keep no thumbnails or texts for the report.")
@options.preprocessing
@options.reading
@options.batch_size
@options.machine
@options.as_json
def build(
    data: Path,
    out: Path,
    layers: list[str] | None,
    pool: str,
    metric: str,
    as_json: bool,
    **given: Any,
) -> None:
    """Store a model's activations for its training data.

    MODEL is a Hugging Face name or folder, timm:NAME, an .onnx or .keras file, or module:function
    for any classifier. With column:NAME, the model's answers are in that column of the tables.

    DATA is a folder of class folders, an .npz, or a CSV, TSV, Excel, JSON Lines or Parquet table
    of texts, paths of images or sounds, or features.

    If a build is interrupted, the same command resumes it.
    """
    from layerknn.cli.jobs import cluster
    from layerknn.data.streams import Data
    from layerknn.monitor import building, from_files, labelled

    if given["unseen"]:
        refuse_given(given, ["scheduler"], "with --unseen, which works in this process")
    else:
        refuse_given(given, ["max_risk", "answer"], "without --unseen (give it to fit)")
    with cluster(given["scheduler"]) as client:
        stored = layers, pool, metric, given["class_names"], not given["no_previews"], client
        more = {name: given[name] for name in ("encoder", "views", "device")}
        plan = building.BuildOptions(*stored, output=given["scores"], **more)
        with from_files.training(data, plan, given) as (model, batches, plan):
            if given["unseen"]:
                folder, _ = labelled.from_labelled(
                    *(model, Data(batches), out, plan, NEIGHBOURS),
                    {"threads": given["threads"]},
                    max_risk=given["max_risk"] or 0.05,
                    answer=given["answer"] or "corrected",
                )
            else:
                folder, _ = building.build(model, Data(batches), out, plan)
    if features := folder._feature_names:
        note(f"The model gets {len(features)} features: {some(features, 8)}.")
    facts = described(out)
    lines = [sentences(facts)[0], f"Next: {command('fit', out)} HELDOUT_DATA"]
    if given["unseen"]:
        lines = [*sentences(facts), f"Next: {command('assess', out)} NEW_DATA"]
    output.show(facts, as_json, *lines)
