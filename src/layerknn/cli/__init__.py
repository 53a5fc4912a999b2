"""The command line. Commands import what they need when they run, so that help is instant."""

from typing import Any

import click

from layerknn.cli import (
    assess,
    build,
    demo,
    fit,
    info,
    journal,
    label,
    review,
    rows,
    serve,
    status,
)
from layerknn.cli.output import for_people
from layerknn.journal.address import without_passwords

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
        try:
            with for_people():
                return super().invoke(ctx)
        except click.ClickException as error:  # It is changed in place, to keep its kind.
            error.message = without_passwords(error.message)  # type: ignore[misc]
            raise


@click.group(
    cls=_Commands,
    epilog=_EXAMPLE,
    context_settings={"help_option_names": ["-h", "--help"]},
    commands=[
        demo.demo,
        label.label,
        label.labels,
        build.layers,
        build.build,
        fit.fit,
        fit.calibrate,
        assess.assess,
        fit.evaluate,
        assess.report,
        status.status,
        serve.serve,
        review.queue,
        review.review,
        review.link,
        journal.outcomes,
        journal.learn,
        rows.add_classes,
        rows.rename_classes,
        journal.journal,
        journal.erase,
        build.clean,
        rows.audit,
        rows.relabel,
        rows.condense,
        info.info,
        info.verify,
        info.prepare,
    ],
)
@click.version_option(package_name="layerknn")
def main() -> None:
    """Tell which predictions of a classifier to distrust, and why."""
