"""`rota logs`: a job's output, whichever pod it comes from."""

from typing import Annotated

import typer

from rota_cli.commands.options import Context, Kubeconfig, Namespace, complete_job, connect


def logs(
    job: Annotated[str, typer.Argument(autocompletion=complete_job)],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Through every resize, until the job ends.")] = False,
    rank: Annotated[int, typer.Option(min=0, help="The worker.")] = 0,
    container: Annotated[str | None, typer.Option("--container", "-c", help="Instead of the training one.")] = None,
    tail: Annotated[int, typer.Option(min=-1, help="Begin with only this many lines.")] = -1,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Put its time before each line.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print rank 0's log, and after a failure that of the worker that failed first."""
    from rota_cli.worker_logs import WorkerLogs

    reader = WorkerLogs(connect(kubeconfig, context, namespace), job, rank, container, tail, timestamps)
    if follow:
        reader.follow()
    else:
        reader.show()
