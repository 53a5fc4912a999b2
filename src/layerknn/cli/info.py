"""`info`, `verify` and `prepare`: what a run folder holds."""

from pathlib import Path
from typing import Any

import click

from layerknn.cli import options, output
from layerknn.core.errors import Error, muted, some
from layerknn.core.wording import command, counted, in_bytes


@options.command("info runs/bert --json")
@options.folder
@options.as_json
def info(folder: Path, as_json: bool) -> None:
    """Describe a run: its model, data, layers and detector."""
    facts = described(folder)
    settings = {name: value for name, value in facts["settings"].items() if value is not None}
    lines = [f"  {name.replace('_', ' ')}: {_listed(value)}" for name, value in settings.items()]
    if facts["class_names"]:
        lines.append(f"  classes: {_listed(facts['class_names'])}")
    stored, *detector = sentences(facts)
    layers = ["", output.table(facts["layers"])] if facts["layers"] else []
    output.show(facts, as_json, stored, *lines, *layers, "", *detector)


@options.command("verify runs/bert")
@options.folder
@options.as_json
def verify(folder: Path, as_json: bool) -> None:
    """Check every file of a run, and name any that is damaged.

    --json gives "intact", and "error" if that is false.
    """
    from layerknn.run import Run

    try:
        facts = Run.verify(folder)
    except (Error, OSError) as error:
        if as_json:
            output.show(
                {"path": str(folder.absolute()), "intact": False, "error": str(error)}, True
            )
        raise
    result = {"path": facts["path"], "samples": facts["samples"], "intact": True}
    output.show(result, as_json, f"{folder} is intact: {facts['samples']:,} samples.")


def described(path: Path) -> dict[str, Any]:
    """A run's facts as plain values."""
    from layerknn.run import Run

    with muted():  # `info` refuses the damaged detector that opening warns of.
        return Run.open(path).info()


def sentences(facts: dict[str, Any]) -> list[str]:
    """What is stored, in one sentence, and then the state of the detector."""
    kinds = {"multilabel": "samples with tags", "entities": f"texts of {facts['rows']:,} words"}
    lines = [
        f"{facts['path']} holds {facts['samples']:,} {kinds.get(facts['task'], 'samples')} in "
        f"{counted(len(facts['layers']), 'layer')} "
        f"({in_bytes(facts['bytes'])}), compared by {facts['metric']} distance."
    ]
    if (detector := facts["detector"]) is None:
        from layerknn.learning.pool import inputs

        step = (
            "go on labelling the pool" if inputs.exist(Path(facts["path"])) else "run layerknn fit"
        )
        return [*lines, f"There is no detector yet: {step}."]
    search = "approximate" if detector["approximate"] else "exact"
    lines.append(
        f"The detector looks at each input's {detector['k']} nearest samples "
        f'({search} search, method "{detector["method"]}").'
    )
    lines += detector["summary"]
    if not detector["up_to_date"]:
        lines.append(
            "The samples have changed, so any guarantee is void: run layerknn calibrate or fit."
        )
    return lines


def next_step(facts: dict[str, Any], folder: Path, ask: str | None = None) -> list[str]:
    """The command that follows a build or a fit. `ask` is the second model that this one had."""
    from layerknn.data.layout import ANSWER

    if facts["detector"] is None:
        return [f"Next: {command('fit', folder)} HELDOUT_DATA"]
    step = f"Next: {command('assess', folder)} NEW_DATA --record --out FILE"
    forgotten = ask and not ask.startswith(ANSWER)
    return [step, *(["Give it the same --ask options again."] if forgotten else [])]


def _listed(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {entry}" for key, entry in value.items()]
    return some(value, 10) if isinstance(value, list | tuple) else str(value)


@options.command("prepare", "prepare runs/bert")
@click.argument("folders", metavar="[DIR]...", nargs=-1, type=options.EXISTING)
@options.as_json
def prepare(folders: tuple[Path, ...], as_json: bool) -> None:
    """Compile the search and index each DIR, ahead of time.

    It is a step in building a container image. The first answer of a new process then waits for
    neither, even where nothing can be written. Without DIR it only compiles.
    """
    import compileall

    from layerknn.core.progress import progress
    from layerknn.run import Run
    from layerknn.search import rehearsal
    from layerknn.search.kernels import compilation, metrics

    with progress("Compiling", len(metrics.METRICS), "metrics") as bar:
        for metric in metrics.METRICS:
            rehearsal.rehearse(metric, approximately=True)
            bar.update()
    if compilation.unsaved:
        places = " or ".join(map(str, compilation.folders()))
        raise Error(
            f"The compiled search cannot be saved in {places}. Set "
            "NUMBA_CACHE_DIR to a folder that can be written, now and when layerknn runs."
        )
    compileall.compile_dir(Path(__file__).parents[1], quiet=2)
    for folder in folders:
        Run.open(folder).prepare()
    lines = ["The search is compiled.", *(f"{folder} is indexed." for folder in folders)]
    output.show({"runs": [str(folder.absolute()) for folder in folders]}, as_json, *lines)
