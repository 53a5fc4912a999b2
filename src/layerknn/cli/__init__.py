"""The command line. Commands import what they need when they run, so that help is instant."""

from typing import Any

import click

from layerknn.cli.commands import (
    assessing,
    building,
    cleaning,
    curating,
    describing,
    fitting,
    journaling,
    preparing,
    reviewing,
    watching,
)
from layerknn.cli.commands.demo import demo
from layerknn.cli.messages import for_people

_EXAMPLE = """\b
Example:
  layerknn build ./my-model train.csv --out run
  layerknn fit run heldout.csv --max-risk 0.02
  layerknn assess run new.csv --out verdicts.csv

Run layerknn COMMAND --help for a command's options."""


class _Commands(click.Group):
    """Lists the commands in the order of their use. A refusal exits with status 1."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        with for_people():
            return super().invoke(ctx)


@click.group(
    cls=_Commands,
    epilog=_EXAMPLE,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        demo,
        building.layers,
        building.build,
        fitting.fit,
        fitting.calibrate,
        assessing.assess,
        fitting.evaluate,
        assessing.report,
        watching.status,
        reviewing.queue,
        reviewing.review,
        reviewing.learn,
        journaling.journal,
        journaling.erase,
        cleaning.clean,
        curating.audit,
        curating.relabel,
        curating.condense,
        describing.info,
        describing.verify,
        preparing.prepare,
    ],
)
@click.version_option(package_name="layerknn")
def main() -> None:
    """Tell which predictions of a classifier to distrust, and why."""
