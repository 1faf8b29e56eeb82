"""The `rota` command: it lists the commands of `commands/` and prints their errors."""

import sys

import typer

from rota_cli.commands import demo, plan, sandbox, simulate
from rota_cli.errors import UserError

app = typer.Typer(
    help="Schedule training jobs on a Kubernetes cluster of mixed GPUs.",
    no_args_is_help=True,
    rich_markup_mode=None,  # Loading rich would double the time of --help.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.callback()(lambda: None)

app.command()(plan.plan)
app.command()(simulate.simulate)
app.command()(demo.demo)
app.add_typer(sandbox.app, name="sandbox")


def main() -> None:
    try:
        app()
    except UserError as error:
        sys.exit(f"rota: {error}")
