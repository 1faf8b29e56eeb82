"""What the kubelet asks of whatever runs containers: `played` pretends to, and `local` starts processes."""

import asyncio
import datetime
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import NamedTuple, Protocol

from rota_cli.sandbox.api import Object

_LOG_LINES = 10_000


class Waiting(Exception):
    """The pod can't start yet. The kubelet reports why, and tries again."""

    def __init__(self, reason: str, message: str) -> None:
        self.state = {"reason": reason, "message": message}


class Exit(NamedTuple):
    code: int
    at: float
    reason: str = ""
    message: str = ""


class Container(ABC):
    def __init__(self, spec: Object) -> None:
        self.spec = spec
        self.started_at: float | None = None
        self.exit: asyncio.Future[Exit] = asyncio.get_running_loop().create_future()
        self.log: deque[tuple[float, str]] = deque(maxlen=_LOG_LINES)
        self.lines_written = 0

    @property
    def running(self) -> bool:
        return self.started_at is not None and not self.exit.done()

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    def terminate(self) -> None: ...

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    def update(self, pod: Object) -> None:
        """The pod's labels or annotations may have changed."""

    def flush(self) -> None:  # noqa: B027
        """Someone is about to read the log."""

    def print(self, text: str) -> None:
        for line in text.splitlines() or [""]:
            self.log.append((time.time(), line))
            self.lines_written += 1

    def finish(self, code: int, reason: str = "", message: str = "") -> None:
        if code and not message and self.spec.get("terminationMessagePolicy") == "FallbackToLogsOnError":
            message = "".join(f"{line}\n" for _, line in list(self.log)[-80:])[-2048:]
        self.exit.set_result(Exit(code, time.time(), reason or ("Error" if code else "Completed"), message))


class Runtime(Protocol):
    async def prepare(self, pod: Object) -> dict[str, Container]:
        """The pod's containers by name, not yet started. It has its `status.podIP`. Raises `Waiting`."""

    def discard(self, pod: Object) -> None:
        """The pod is gone."""


def container_specs(pod: Object) -> list[Object]:
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


def timestamp(seconds: float, precision: str = "seconds") -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat(timespec=precision).replace("+00:00", "Z")
