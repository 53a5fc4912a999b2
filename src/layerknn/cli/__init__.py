"""The command line. Commands import what they need when they run, so that help is instant."""

from typing import Any

import click

from layerknn.cli.demo import demo
from layerknn.errors import Error


class _Commands(click.Group):
    """Shows a refusal as its message, without a traceback, and exits with status 1."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands)
@click.version_option(package_name="layerknn")
def main() -> None:
    """Tell which predictions of a neural classifier to distrust, and why."""


main.add_command(demo)
