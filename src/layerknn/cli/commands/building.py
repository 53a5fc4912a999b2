"""`layers` and `build`: from a model and its training data to a run folder."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from layerknn.cli import options, output
from layerknn.cli.commands.describing import described, sentences
from layerknn.cli.messages import note, warn
from layerknn.cli.settings import Reading, Settings, refuse_given
from layerknn.errors import Error, some

if TYPE_CHECKING:
    from layerknn.cli.models import Loaded
    from layerknn.cli.preprocessing import Batches
    from layerknn.cli.samples import Samples
    from layerknn.repository import Repository

CHECKED_ROWS = 1_000
LEAST_AGREEMENT = 0.5


@options.command("layers timm:resnet18", "layers models:load_cnn train/ --pool flatten")
@click.argument("model")
@click.argument("data", type=options.EXISTING, required=False)
@options.pool
@options.preprocessing
@options.reading
@options.as_json
def layers(data: Path | None, pool: str, as_json: bool, **given: Any) -> None:
    """List a model's layers, and which of them build stores.

    Shapes are those for the first sample of DATA, or else for a made-up one.
    """
    from layerknn.capturing import list_layers
    from layerknn.cli.probing import layers_without_data
    from layerknn.cli.sources import OPTIONS, open_samples

    loaded, settings, reading = _load(given)
    if data is None:
        refuse_given(given, OPTIONS, "without DATA")
        listed = layers_without_data(loaded, settings, pool)
    else:
        with open_samples(data, reading, loaded.takes, labelled=False) as samples:
            batches, _ = _batches(loaded, settings, samples, 1, pool)
            listed = list_layers(loaded.model, batches, pool)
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
    total = f"\nThe {len(chosen)} default layers take {output.size(sum(chosen))} per sample."
    output.show(list(map(asdict, listed)), as_json, output.table(rows), total)


@options.command(
    "build ./my-bert train.csv --label-column category --out runs/bert",
    "build cnn.onnx train/ --mean 0.5 --std 0.25 --out runs/cnn",
    "build models:load_mlp train.npz --out runs/mlp",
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
@click.option(
    "--metric",
    type=click.Choice(["braycurtis", "cosine", "euclidean", "manhattan"]),
    default="braycurtis",
    show_default=True,
    help="The distance between activations.",
)
@click.option(
    "--class-names",
    type=options.class_names,
    metavar="A,B,...|FILE",
    help="The model's classes in its order.  [default: its own names]",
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

    MODEL is a Hugging Face name or folder, timm:NAME, an .onnx or .keras file, or module:function.

    DATA is a folder of class folders, an .npz, or a CSV, TSV, Excel, JSON Lines or Parquet table
    of texts, image paths or numbers. If a build is interrupted, the same command resumes it.
    """
    from layerknn.capturing import Capturer
    from layerknn.capturing.data import Data, peek
    from layerknn.cli import labels, runs
    from layerknn.cli.sources import open_samples
    from layerknn.monitor import Monitor

    loaded, settings, reading = _load(given)
    with (
        open_samples(data, reading, loaded.takes, labelled=True) as samples,
        runs.cluster(given["scheduler"]) as client,
    ):
        batches, settings = _batches(loaded, settings, samples, given["batch_size"], pool)
        first, _ = peek(Data(replace(batches, size=1)))
        classes = Capturer.plan(loaded.model, first, layers, pool).recipe.classes
        names = given["class_names"] or loaded.class_names or ()
        if given["class_names"] and len(names) != classes:
            raise Error(f"The model has {classes} classes, but --class-names has {len(names)}.")
        labels.warn_if_reordered(names, loaded.class_names or ())
        if len(names) != classes:
            names = labels.names_from(samples.labels, classes)
        repository = Monitor.build(
            loaded.native if client else loaded.model,
            replace(batches, indices=labels.indices(samples.labels, names, classes)),
            out,
            layers,
            pool,
            metric,
            class_names=names,
            previews=not given["no_previews"],
            _metadata=settings.to_metadata(),
            **client,
        ).repository
    if layers is None:
        _check_agreement(repository, classes)
    facts = described(repository)
    output.show(facts, as_json, sentences(facts)[0], f"Next: layerknn fit {out} HELDOUT_DATA")


def _load(given: dict[str, Any]) -> tuple["Loaded", Settings, Reading]:
    from layerknn.cli import models, runs

    paths: dict[str, Any] = {
        name: models.anchored(given[name]) for name in ("model", "preprocessor") if given[name]
    }
    chosen: dict[str, Any] = {x: given[x] or None for x in runs.picked(Settings, given)}
    settings = Settings(**chosen | paths)
    loaded = models.load(
        paths.get("model", ""), settings.preprocessor, given.get("device"), given.get("threads")
    )
    return loaded, settings, Reading(settings, **runs.picked(Reading, given))


def _batches(
    loaded: "Loaded", settings: Settings, samples: "Samples", size: int, pool: str
) -> tuple["Batches", Settings]:
    """The samples without labels, and the settings that later commands need to read others."""
    from layerknn.cli.preprocessing import Batches, encoder, refuse_unused

    encode, completed = encoder(loaded, settings, samples.kind, samples.first(), pool)
    refuse_unused(loaded, vars(settings), samples.kind)
    if samples.features:
        note(f"The model gets {len(samples.features)} features: {some(samples.features, 8)}.")
    kind = None if samples.kind == "arrays" else samples.kind
    stored = replace(completed, input_kind=kind, feature_columns=samples.features)
    return Batches(samples, encode, size), stored


def _check_agreement(repository: "Repository", classes: int) -> None:
    """A wrong class order or preprocessing shows as a model that fails on its training data."""
    last = repository.layers[-1]
    if repository._widths[last] != classes:
        return
    rows = range(0, len(repository), -(-len(repository) // CHECKED_ROWS))
    agreement = (repository._vectors(last, rows).argmax(axis=1) == repository.labels[rows]).mean()
    if agreement < max(LEAST_AGREEMENT, 1.2 / classes):
        warn(
            f"The model predicts the label of only {agreement:.0%} of its training data. Check the "
            "order of the classes (--class-names) and the preprocessing."
        )
