"""The arguments and options that several commands share."""

import math
import os
import re
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from layerknn.cli import output
from layerknn.core.wording import flag
from layerknn.data.settings import MAX_SIDE, USUAL_COLUMNS
from layerknn.journal import address

Decorator = Callable[[Any], Any]
PROPORTION = click.FloatRange(0, 1, min_open=True, max_open=True)
EXISTING = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class _Command(click.Command):
    """Keeps standard output for the results while it runs."""

    def invoke(self, ctx: click.Context) -> Any:
        with output.reserved():
            return super().invoke(ctx)


class _JournalPath(click.Path):
    """A file, or a URL, of which no message may quote the password."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        place = address.read(value)
        return super().convert(place, param, ctx) if isinstance(place, Path) else place


JOURNAL = _JournalPath(dir_okay=False, path_type=Path)


def group(*decorators: Decorator) -> Decorator:
    """Applies `decorators` as if they were written one below the other."""

    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def command(*examples: str) -> Decorator:
    """A command whose help ends with `examples`."""
    lines = "".join(f"\n  layerknn {example}" for example in examples)
    return click.command(cls=_Command, epilog=f"\b\nExample{'s' * (len(examples) > 1)}:{lines}")


def chosen(given: Mapping[str, Any], *names: str) -> Any:
    """Those of the options `names` that have a value. The library has the others' defaults."""
    return {name: given[name] for name in names if given.get(name) not in (None, "")}


def search(given: Mapping[str, Any]) -> Any:
    """Those of the `given` options that concern the search, as `SearchOptions`."""
    from layerknn.search.options import SearchOptions

    return chosen({**given, "device": given["search_device"]}, *SearchOptions.__annotations__)


def refuse(names: Container[str], reason: str) -> None:
    """Refuses any of these options that was given, rather than ignoring it."""
    context = click.get_current_context()
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") == ParameterSource.COMMANDLINE
        if given and option.name in names:
            raise click.UsageError(f"{option.opts[0]} {reason}.")


def out_file(*suffixes: str, required: bool = False) -> Decorator:
    """`--out FILE`, which is checked before the slow work."""

    def check(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
        if path is not None and path.suffix.lower() not in suffixes:
            raise click.BadParameter(f"The file's name must end in {' or '.join(suffixes)}.")
        if path is not None and not path.parent.is_dir():
            raise click.BadParameter(f"There is no folder {path.parent}.")
        return path

    file = click.Path(dir_okay=False, path_type=Path)
    text = f"Write this {', '.join(suffixes)} file."
    return click.option("--out", type=file, callback=check, required=required, help=text)


def names(text: str) -> list[str]:
    """Names with commas between them, or those in a text file, one on each line."""
    if os.path.isfile(text):  # noqa: PTH113 (a long list of names makes pathlib raise)
        try:
            found = Path(text).read_text("utf-8-sig").splitlines()
        except UnicodeError as error:
            raise ValueError(f"{text} is not UTF-8 text. Save it as UTF-8.") from error
    elif text.lower().endswith(".txt"):
        raise ValueError(f"There is no file {text}.")
    else:
        found = text.split(",")
    if not (kept := [name.strip() for name in found if name.strip()]):
        raise ValueError("It holds no names.")
    return kept


def class_names(text: str) -> list[str]:
    """As `names`. A classifier has several classes, so one name alone is a misspelt path."""
    if (found := names(text)) == [text.strip()]:
        raise ValueError(f"There is no file {text}. Give a file, or all names like cat,dog.")
    return found


def thresholds(text: str) -> list[float] | dict[str, float]:
    """One number, one for each label, or NAME=NUMBER for some."""
    pairs = [entry.rpartition("=") for entry in names(text)]
    try:
        numbers = [float(number) for *_, number in pairs]
    except ValueError:
        numbers = []
    if not numbers or len({sign for _, sign, _ in pairs}) > 1:
        raise ValueError("Write it like 0.3, like 0.3,0.5,0.2 or like urgent=0.3,spam=0.8.")
    named = {name.strip(): number for (name, *_), number in zip(pairs, numbers, strict=True)}
    return named if pairs[0][1] else numbers


def _size(text: str) -> list[int]:
    match = re.fullmatch(r"(\d+)(?:[x×](\d+))?", text.lower())
    sides = [int(match[1]), int(match[2] or match[1])] if match else [0]
    if not 0 < min(sides) <= max(sides) <= MAX_SIDE:
        raise ValueError(f"Write it like 224 or 96x128, with at most {MAX_SIDE} pixels a side.")
    return sides


def _per_channel(text: str) -> list[float]:
    numbers = [float(part) for part in text.split(",")]
    if len(numbers) not in (1, 3) or not all(map(math.isfinite, numbers)):
        raise ValueError("Give one number, or three like 0.485,0.456,0.406.")
    return numbers


def _deviations(text: str) -> list[float]:
    if min(numbers := _per_channel(text)) <= 0:
        raise ValueError("A standard deviation must be above 0.")
    return numbers


class Metric(click.Choice):
    """The search's metrics. They are looked up late, since that imports NumPy."""

    def __init__(self) -> None:
        self.case_sensitive = True

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        from layerknn.search.kernels.metrics import METRICS

        return tuple(sorted(METRICS))

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "NAME"


def column(role: str) -> Decorator:
    """`--ROLE-column NAME`."""
    plural = {"image": "image paths", "audio": "audio paths", "text_pair": "second texts"}
    what = plural.get(role, f"{role}s")
    text = f"The column of {what}.  [default: {USUAL_COLUMNS[role][0]}]"
    return click.option(f"{flag(role)}-column", metavar="NAME", help=text)


folder = click.argument("folder", metavar="DIR", type=EXISTING)
data = click.argument("data", type=EXISTING)
out_folder = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    required=True,
    help="The new run folder.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
pool = click.option(
    "--pool",
    type=click.Choice(["auto", "flatten"]),
    help="Average feature maps and token sequences, or keep every value. To keep them, texts are "
    "padded to --max-length.  [default: auto]",
)
output_name = click.option(
    "--output",
    metavar="NAME",
    help="Which of the model's outputs holds the scores: its name, or its position from 0.",
)
batch_size = click.option(
    "--batch-size",
    type=click.IntRange(1),
    metavar="N",
    help="The most samples per forward pass.  [default: 64]",
)
file_format = group(
    click.option("--encoding", metavar="NAME", help="A text file's encoding.  [default: Unicode]"),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
)
reading = group(*map(column, USUAL_COLUMNS), file_format)
feature_columns = click.option(
    "--feature-columns",
    type=names,
    metavar="A,B,...",
    help="The columns of features, in the model's order.  [default: all but label and id]",
)
bit_depth = click.option(
    "--bit-depth",
    type=click.IntRange(1, 32),
    metavar="N",
    help="How many bits are used in image files that have more than 8.  [default: 16]",
)
preprocessing = group(
    feature_columns,
    click.option(
        "--score-columns",
        type=names,
        metavar="A,B,...",
        help="With column:NAME, the answer's probability, or a score for each class in order.",
    ),
    click.option(
        "--preprocessor",
        metavar="NAME",
        help="A Hugging Face name or folder that prepares the texts, images or sounds.  "
        "[default: the model's own]",
    ),
    click.option(
        "--max-length",
        type=click.IntRange(1, 2**20),
        metavar="N",
        help="Cut texts to this many tokens.  [default: the model's limit, or else 512]",
    ),
    click.option(
        "--image-size",
        type=_size,
        metavar="SIDE|HxW",
        help="Resize images to this.  [default: the model's size, or else the first image's]",
    ),
    click.option(
        "--pixel-max",
        type=click.Choice([1, 255]),
        help="The value of a white pixel, before --mean and --std.  [default: 255 for a Keras "
        "model that rescales or an ONNX model that takes bytes, or else 1]",
    ),
    bit_depth,
    click.option(
        "--mean",
        type=_per_channel,
        metavar="R,G,B",
        help="Subtract this from pixels. One number serves all channels.  "
        "[default: 0, or a timm model's own]",
    ),
    click.option(
        "--std",
        type=_deviations,
        metavar="R,G,B",
        help="Divide pixels by this, after --mean.  [default: 1, or a timm model's own]",
    ),
)
label_file = group(
    click.argument("file", type=EXISTING_FILE), column("label"), column("id"), file_format
)
device = click.option("--device", metavar="DEVICE", help="The device for the model, such as cuda.")
journal = click.option(
    "--journal",
    type=JOURNAL,
    metavar="FILE|URL",
    help="The journal, as a file or postgresql:// URL.  [default: in the run folder]",
)
machine = group(
    device,
    click.option(
        "--threads",
        type=click.IntRange(1),
        metavar="N",
        help="Threads for torch and the search.  [default: all CPUs]",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Spread the work over this Dask cluster."),
)
approximate = click.option("--approximate", is_flag=True, help="Search faster but not exactly.")
asking = group(
    click.option(
        "--ask",
        metavar="MODEL",
        help="A second model for the doubtful inputs: chat:NAME for a language model, "
        "module:function, or column:NAME. A run remembers only a column.",
    ),
    click.option(
        "--ask-url",
        metavar="URL",
        help="With chat:NAME, an OpenAI-compatible endpoint. The key is read from OPENAI_API_KEY.  "
        "[default: OPENAI_BASE_URL, or else OpenAI's]",
    ),
    click.option("--ask-prompt", metavar="TEXT", help="With chat:NAME, describe the task."),
    click.option(
        "--ask-examples",
        type=click.IntRange(0),
        metavar="N",
        help="With chat:NAME, show so many labelled examples.  [default: 20]",
    ),
    click.option(
        "--ask-max-calls",
        type=click.IntRange(0),
        metavar="N",
        help="With chat:NAME, make at most so many calls in 24 hours.  [default: 10000]",
    ),
)
ask_cost = click.option(
    "--ask-cost",
    type=click.FloatRange(0, 1),
    metavar="C",
    help="The price of one call of the second model, in reviews by a person.  [default: 0.02]",
)
# For the commands that run a folder's model on DATA.
running = group(
    click.option(
        "--model",
        metavar="MODEL",
        help="The run's model, if it is module:function, was an object in Python, or has moved.",
    ),
    click.option(
        "--encoder",
        metavar="NAME",
        help="The run's encoder, if it is module:function or has moved.",
    ),
    asking,
    preprocessing,
    reading,
    batch_size,
    click.option(
        "--approximate/--exact",
        default=None,
        help="Search faster but not exactly.  [default: as fitted, or else exact]",
    ),
    click.option(
        "--search-device", metavar="DEVICE", help="A torch device for the search.  [default: cpu]"
    ),
    machine,
    as_json,
)
listening = group(
    click.option(
        "--port", type=click.IntRange(0, 65535), default=8077, metavar="N", show_default=True,
        help="The app's port. With 0 it takes any free one.",
    ),
    click.option(
        "--host", default="127.0.0.1", metavar="ADDRESS", show_default=True,
        help="Where the app listens. Any other address exposes private data, without encryption.",
    ),
    click.option(
        "--allow-host", multiple=True, metavar="NAME", help="The app's public name behind a proxy."
    ),
    click.option("--no-browser", is_flag=True, help="Only print the app's address."),
)  # fmt: skip


def place(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `serve_review` that the options of `listening` give."""
    found = {"host": given["host"], "port": given["port"], "allow_hosts": given["allow_host"]}
    return found | {"browser": not given["no_browser"]}
