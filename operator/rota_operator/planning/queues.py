"""The Queue objects as a tree: which are sound, and which one a job belongs to."""

from collections.abc import Mapping

from rota_operator.api.resources import Queue
from rota_operator.view.jobs import Why

DEFAULT = "default"
MAX_DEPTH = 16


class QueueTree:
    def __init__(self, queues: Mapping[str, Queue]) -> None:
        self._queues = queues
        self.faults = {name: fault for name in queues if (fault := self._fault(name))}
        self.sound = sorted(queues.keys() - self.faults.keys())
        self._admitted: dict[tuple[str, str | None], tuple[str | None, Why | None]] = {}

    def lineage(self, name: str | None) -> list[str]:
        """A queue and its ancestors, as far as they exist."""
        names: list[str] = []
        while name is not None and name in self._queues and len(names) <= MAX_DEPTH:
            names.append(name)
            name = self._queues[name].spec.parent
        return names

    def admit(self, namespace: str, asked: str | None) -> tuple[str | None, Why | None]:
        """The queue that a job is counted in, or why it can't use it."""
        if (namespace, asked) not in self._admitted:
            name = asked or self._default(namespace)
            closed = self._closed(name, namespace) if name and self._queues else None
            self._admitted[namespace, asked] = (None if closed or not self._queues else name, closed)
        return self._admitted[namespace, asked]

    def _default(self, namespace: str) -> str | None:
        """The deepest queue that lists the namespace, so that leaving `queue` out escapes no limit."""
        listing = [name for name in sorted(self._queues) if namespace in (self._queues[name].spec.namespaces or ())]
        fallback = DEFAULT if DEFAULT in self._queues else None
        return max(listing, key=lambda name: len(self.lineage(name)), default=fallback)

    def _closed(self, name: str, namespace: str) -> Why | None:
        if name not in self._queues:
            return Why("UnknownQueue", f"there is no Queue {name}")
        if name in self.faults:
            return Why("UnknownQueue", f"Queue {name} can't be used: {self.faults[name]}")
        for each in self.lineage(name):
            allowed = self._queues[each].spec.namespaces
            if allowed is not None and namespace not in allowed:
                return Why("QueueNotAllowed", f"Queue {each} does not take jobs from namespace {namespace}")
        return None

    def _fault(self, name: str) -> str | None:
        lineage = self.lineage(name)
        if len(lineage) > MAX_DEPTH:
            return f"its parents form a cycle, or a chain of more than {MAX_DEPTH}"
        if missing := self._queues[lineage[-1]].spec.parent:
            return f"the parent {missing} does not exist"
        for each in lineage:
            spec = self._queues[each].spec
            if not all(0 < len(gpu_type) <= 253 for gpu_type in (*spec.guarantee, *spec.limit)):
                return f"Queue {each} has a GPU type whose name is empty or too long"
        return None
