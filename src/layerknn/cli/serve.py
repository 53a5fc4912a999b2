"""`serve`: the monitor over HTTP."""

import re
import time
import warnings
from functools import lru_cache, partial
from importlib import resources
from pathlib import Path
from typing import Any

import click

from layerknn.cli import journal, options, output, review
from layerknn.core.errors import require
from layerknn.core.wording import command

_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
_OF_APP = ("host", "port", "allow_host", "second_answers", "name_header", "lead")
_OF_MODEL = (
    *("model", "encoder", "ask", "ask_url", "ask_prompt", "ask_examples", "ask_max_calls"),
    *("score_columns", "preprocessor", "max_length", "image_size", "pixel_max", "mean", "std"),
    *("batch_size", "approximate", "search_device", "device", "threads"),
)


def _like(other: click.Command, *names: str) -> options.Decorator:
    """Gives a command those options of an `other`."""

    def decorate(command: click.Command) -> click.Command:
        command.params += [x for x in other.params if x.name in names]
        return command

    return decorate


def _period(text: str) -> float:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd])", text.strip().lower())
    if not found or not float(found[1]):
        raise ValueError("Write it like 30m, 1h or 7d.")
    return float(found[1]) * _SECONDS[found[2]]


def _print_rules(context: click.Context, _option: click.Parameter, wanted: bool) -> None:
    if wanted:
        rules = resources.files("layerknn") / "server" / "alerts.yml"
        click.echo(rules.read_text("utf-8"), nl=False)
        context.exit()


@lru_cache(maxsize=256)
def _log_once(text: str, _minute: int) -> None:
    output.note(f"{time.strftime('%Y-%m-%d %H:%M:%S')} Warning: {text}")


def _log(message: Warning | str, *_: object, **__: object) -> None:
    """A warning that goes on is shown once a minute, where other commands show it once."""
    _log_once(output.worded(message), int(time.monotonic() // 60))


@_like(journal.learn, *_OF_MODEL)
@_like(review.review, *_OF_APP)
@options.command(
    "serve runs/bert",
    "serve runs/bert --journal postgresql://db/tickets --learn-every 1h",
    "serve --alert-rules > layerknn-rules.yml",
)
@options.folder
@options.journal
@click.option(
    "--webhook", envvar="LAYERKNN_WEBHOOK", metavar="URL", show_envvar=True,
    help="Post alerts and answers there. Give all servers of a journal the same URL. Prefer the "
    "variable, since other users can read an argument.",
)  # fmt: skip
@click.option("--webhook-inputs", is_flag=True, help="Add the input's text to webhooks.")
@click.option("--learn-every", type=_period, metavar="PERIOD", help="Run learn so often, like 1h.")
@click.option(
    "--max-waiting", type=click.IntRange(1), metavar="N",
    help="Answer 429 while so many requests are under way.  [default: 256]",
)  # fmt: skip
@click.option(
    "--alert-rules", is_flag=True, is_eager=True, expose_value=False, callback=_print_rules,
    help="Print the alert rules for Prometheus, and exit.",
)  # fmt: skip
def serve(folder: Path, **given: Any) -> None:
    """Assess and record inputs over HTTP, beside the review app.

    It prints its address when it is ready, describes its routes at /docs, and has metrics for
    Prometheus at /metrics. Programs send "Authorization: Bearer" with the token in
    LAYERKNN_API_TOKEN, which has to be set. Where other machines can connect, it needs 20
    characters or more. It does not open the review app: make a link to that with layerknn link.
    """
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        require(module, "app")
    from layerknn.cli import jobs
    from layerknn.server import lifecycle
    from layerknn.web.hosting import Hosting

    if given["webhook_inputs"] and not given["webhook"]:
        raise click.UsageError("--webhook-inputs needs --webhook.")
    warnings.showwarning = _log
    hosting = Hosting(*(given[name] for name in _OF_APP))
    duties = lifecycle.Duties(**options.chosen(given, *lifecycle.Duties.__annotations__))

    def announce(address: str) -> None:
        output.say(address)
        link = command("link", folder, "NAME", "--address", address, journal=given["journal"])
        output.aside(
            f"The server is ready, and Ctrl-C stops it. {address}/docs describes its routes.\n"
            f"To let somebody into the review app, run: {link}"
        )

    opened = partial(jobs.opened, folder, given)
    lifecycle.serve(opened, hosting, duties, options.search(given), announce)
