"""The `attnmask` command."""

import typer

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
