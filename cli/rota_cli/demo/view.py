"""What a demo shows: the nodes' GPUs and the jobs, as the API server has them now."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rota_cli.overview.jobs import Job, JobTable, short_type
from rota_cli.sandbox.api import Api, Object
from rota_operator.api.job_status import Phase, TrainingJobStatus
from rota_operator.api.names import GPU_RESOURCE

_COLOURS = ("cyan", "magenta", "green", "yellow")


@dataclass(frozen=True)
class View:
    nodes: list[Object]
    jobs: dict[str, TrainingJobStatus]
    rows: Sequence[Job] = ()

    @classmethod
    def read(cls, api: Api) -> "View":
        jobs = sorted(api.items("TrainingJob"), key=lambda job: job["metadata"]["creationTimestamp"])
        statuses = {job["metadata"]["name"]: TrainingJobStatus.model_validate(job.get("status", {})) for job in jobs}
        return cls(api.items("Node"), statuses, msgspec.convert(jobs, list[Job]))

    def gpus(self, job: str) -> int:
        """How many the job is running on."""
        status = self.jobs[job]
        return status.assignment.gpus if status.assignment and status.phase == Phase.RUNNING else 0

    def where(self, job: str) -> str:
        assignment = None if self.jobs[job].finished else self.jobs[job].assignment
        return f"{assignment.gpus} x {_short(assignment.gpu_type)}" if assignment else ""

    def __rich__(self) -> RenderableType:
        return Group(self._node_grid(), "", self._job_table())

    def _colour(self, job: str) -> str:
        return _COLOURS[list(self.jobs).index(job) % len(_COLOURS)]

    def _node_grid(self) -> Table:
        """Each GPU shows the first letter of the job that it is assigned to."""
        grid = Table.grid(padding=(0, 3))
        grid.add_row(*(Text(node["metadata"]["name"], "bold") for node in self.nodes))
        grid.add_row(*map(self._gpu_cells, self.nodes))
        return grid

    def _gpu_cells(self, node: Object) -> Text:
        cells = [
            Text(f" {job[0]} ", f"black on {self._colour(job)}")
            for job, status in self.jobs.items()
            if status.assignment and not status.finished
            for worker in status.assignment.workers
            if worker.node == node["metadata"]["name"]
            for _ in range(worker.gpus)
        ]
        free = int(node["status"]["allocatable"][GPU_RESOURCE]) - len(cells)
        return Text("").join([*cells, Text(" . " * free, "on grey23")])

    def _job_table(self) -> Text:
        table = Text(JobTable(last="LEFT").of(self.rows), no_wrap=True)
        for job in self.jobs:
            table.highlight_regex(rf"(?m)^{re.escape(job)} ", self._colour(job))
        return table


def _short(gpu_type: str) -> str:
    """`A100` for `NVIDIA-A100-SXM4-80GB`."""
    return short_type(gpu_type).partition("-")[0]
