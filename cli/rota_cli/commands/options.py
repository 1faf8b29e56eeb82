"""The options that commands have in common with kubectl."""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rota_cli.errors import UserError

if TYPE_CHECKING:
    from rota_cli.cluster import Cluster


class Form(StrEnum):
    JSON = "json"
    YAML = "yaml"


Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="The default is the context's.")]
Context = Annotated[str | None, typer.Option("--context", help="The kubeconfig's context.")]
Kubeconfig = Annotated[Path | None, typer.Option("--kubeconfig", help="Instead of $KUBECONFIG or ~/.kube/config.")]
Watch = Annotated[bool, typer.Option("--watch", "-w", help="Go on to print changes.")]


def connect(kubeconfig: Path | None, context: str | None, namespace: str | None) -> "Cluster":
    from rota_cli.cluster import Cluster

    return Cluster(kubeconfig, context, namespace)


def complete_job(ctx: typer.Context, incomplete: str) -> list[str]:
    given = ctx.find_root().params | {name: value for name, value in ctx.params.items() if value}
    with suppress(UserError):
        names = connect(given.get("kubeconfig"), given.get("context"), given.get("namespace")).job_names()
        return [name for name in names if name.startswith(incomplete)]
    return []


def pass_on(
    ctx: typer.Context, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """As with kubectl, these may also come before the command."""
    ctx.default_map = {str(ctx.invoked_subcommand): ctx.params}
