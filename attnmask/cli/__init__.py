"""The `attnmask` command."""

from typing import Annotated

import typer

from attnmask import __version__
from attnmask.bench.command import bench
from attnmask.cli import doctor, show

app = typer.Typer(
    help="Fused attention for PyTorch that takes segment IDs and any sequence length.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (bench, show.show, doctor.doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"attnmask {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
