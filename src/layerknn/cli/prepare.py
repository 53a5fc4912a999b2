"""`prepare`: the work of a first search, done ahead of time."""

from pathlib import Path

import click

from layerknn.cli import options, output
from layerknn.core.errors import Error


@options.command("prepare", "prepare runs/bert")
@click.argument("folders", metavar="[RUN]...", nargs=-1, type=options.EXISTING)
@options.as_json
def prepare(folders: tuple[Path, ...], as_json: bool) -> None:
    """Compile the search and index each RUN, as a step in building an image.

    The first answer of a new process then waits for neither, even where nothing can be written.
    """
    import compileall

    from layerknn.core.progress import progress
    from layerknn.run import Run
    from layerknn.search import rehearsal
    from layerknn.search.kernels import cache, metrics

    with progress("Compiling", len(metrics.METRICS), "metrics") as bar:
        for metric in metrics.METRICS:
            rehearsal.rehearse(metric, approximately=True)
            bar.update()
    if cache.unsaved:
        raise Error(
            f"The compiled search cannot be saved in {' or '.join(map(str, cache.folders()))}. Set "
            "NUMBA_CACHE_DIR to a folder that can be written, now and when layerknn runs."
        )
    compileall.compile_dir(Path(__file__).parents[1], quiet=2)
    for folder in folders:
        Run.open(folder).prepare()
    lines = ["The search is compiled.", *(f"{folder} is indexed." for folder in folders)]
    output.show({"runs": [str(folder.absolute()) for folder in folders]}, as_json, *lines)
