"""A job's log, whose pod changes with every attempt. Word of those changes goes to standard error."""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus

from rota_cli.cluster import Cluster, Json, Unreachable, ignoring
from rota_cli.errors import UserError
from rota_cli.output import one_line, printable
from rota_operator.api import names
from rota_operator.api.job_status import Attempt, Phase, TrainingJobStatus

POLL_SECONDS = 0.5


@dataclass
class WorkerLogs:
    cluster: Cluster
    job: str
    rank: int
    container: str | None
    tail: int
    timestamps: bool
    _read_until: dict[str, datetime | None] = field(default_factory=dict)
    """By pod: the time of the last line printed."""

    def show(self) -> None:
        status, pod = self._look()
        failure = _latest_failure(status)
        if not (pod or failure):
            raise UserError(
                f"{self.job} has no worker {self.rank} with a log: it is {_standing(status)}",
                f"See `rota explain {self.job}`" + ("" if status.finished else ", or wait for one with -f"),
            )
        if pod:
            self._print(pod, follow=False)
        if failure:
            self._report(failure)

    def follow(self) -> None:
        status, pod = self._look()
        failure = _latest_failure(status)
        ended, told = [failure] if failure else [], ""
        while True:
            self._catch_up(pod, ended, follow=not status.finished)
            if status.finished:
                return _note(f"{self.job} is {_standing(status)}")
            if not pod and told != (told := _standing(status)):
                _note(f"waiting for worker {self.rank}; {self.job} is {told}")
            time.sleep(POLL_SECONDS)
            earlier, (status, pod) = status, self._look()
            ended = status.ended_since(earlier)

    def _catch_up(self, pod: Json | None, ended: list[Attempt], follow: bool) -> None:
        """The pod's lines, and the attempts that ended before and after them."""
        number = _number(pod, names.ATTEMPT_LABEL) if pod else 0
        for attempt in (each for each in ended if each.attempt < number):
            self._report(attempt)
        if pod:
            with suppress(Unreachable):  # Proxies cut long streams. If the server is gone, the next look says so.
                self._print(pod, follow)
        for attempt in (each for each in ended if each.attempt >= number):
            self._report(attempt)

    def _look(self) -> tuple[TrainingJobStatus, Json | None]:
        """The job's status, and the worker of the latest attempt that has pods, once it has started."""
        job = self.cluster.job(self.job)
        selector = f"{names.JOB_UID_LABEL}={job['metadata']['uid']},{names.RANK_LABEL}"
        # After a live resize that took pod 0 away, the lowest number that is left has rank 0.
        live = self.rank == 0 and job["spec"].get("liveResize") and job.get("status", {}).get("runningSince")
        selector += "" if live else f"={self.rank}"
        pods = self.cluster.items(self.cluster.path("/api/v1", "pods"), labelSelector=selector)
        pod = max(pods, key=lambda p: (_number(p, names.ATTEMPT_LABEL), -_number(p, names.RANK_LABEL)), default=None)
        started = pod is not None and self._has_started(pod)
        return TrainingJobStatus.model_validate(job.get("status", {})), pod if started else None

    def _container_of(self, pod: Json) -> str:
        known = [each["name"] for each in (*pod["spec"]["containers"], *pod["spec"].get("initContainers", ()))]
        if self.container and self.container not in known:
            raise UserError(f"{self.job} has no container {self.container!r}", f"Choose one of {', '.join(known)}")
        default = pod["metadata"].get("annotations", {}).get(names.CONTAINER_ANNOTATION)
        return self.container or str(default if default in known else known[0])

    def _has_started(self, pod: Json) -> bool:
        name, status = self._container_of(pod), pod["status"]
        containers = (*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ()))
        return any(each["name"] == name and "waiting" not in each["state"] for each in containers)

    def _print(self, pod: Json, follow: bool) -> None:
        """What has not been printed of it yet."""
        name = pod["metadata"]["name"]
        query = {"container": self._container_of(pod), "timestamps": "true", "follow": str(follow).lower()}
        if name not in self._read_until and follow:
            _note(f"attempt {_number(pod, names.ATTEMPT_LABEL)}: pod {name} on node {pod['spec'].get('nodeName')}")
        if self.tail >= 0 and not any(self._read_until.values()) and self._read_until.keys() <= {name}:
            query["tailLines"] = str(self.tail)
        if since := self._read_until.setdefault(name, None):
            query["sinceTime"] = f"{since:%Y-%m-%dT%H:%M:%SZ}"
        with ignoring(HTTPStatus.NOT_FOUND, *((HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR) * follow)):
            for line in self.cluster.lines(self.cluster.path("/api/v1", "pods", name, "log"), **query):
                stamped = line.decode(errors="replace")
                at, text = _split(stamped)
                if at is None or since is None or at > since:
                    self._read_until[name] = at or self._read_until[name]
                    print(printable(stamped if self.timestamps else text), end="", flush=follow)

    def _report(self, attempt: Attempt) -> None:
        _note(f"attempt {attempt.attempt} ended, {attempt.reason}: {attempt.message}")
        if attempt.worker and attempt.log and attempt.worker not in self._read_until:
            _note(f"the last lines of {attempt.worker}, which failed first, on node {attempt.node}")
            print(printable(attempt.log).removesuffix("\n"), flush=True)


def _split(line: str) -> tuple[datetime | None, str]:
    """A kubelet's own complaints come with no time."""
    stamp, _, text = line.partition(" ")
    try:
        return datetime.fromisoformat(stamp).astimezone(UTC), text
    except ValueError:
        return None, line


def _latest_failure(status: TrainingJobStatus) -> Attempt | None:
    """Unless the job has got over it."""
    last = status.history[-1] if status.history and status.phase is not Phase.SUCCEEDED else None
    return last if last and last.worker else None


def _number(pod: Json, label: str) -> int:
    value = pod["metadata"]["labels"].get(label, "")
    return int(value) if value.isdecimal() else 0


def _standing(status: TrainingJobStatus) -> str:
    return f"{status.phase} ({status.message})" if status.message else status.phase


def _note(text: str) -> None:
    sys.stdout.flush()
    print(f"--- {one_line(text)}", file=sys.stderr)
