"""Records what happens to objects, from watches of its own. It shares no code with the operator."""

import json
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import urllib3

from rota_cli.sandbox.api import path
from rota_cli.sandbox.credentials import Credentials


class Event(NamedTuple):
    revision: int
    """etcd's, so it orders the events of all kinds."""
    at: float
    kind: str
    exists: bool
    item: dict


class Recorder:
    def __init__(self, sandbox, *kinds):
        self.events, self.gaps = [], 0
        """A gap is a stretch that a watch missed, as when the API server restarts. A list then stands in for it."""
        tls, port = Credentials(sandbox.folder).tls("admin"), sandbox.folder.config().api_port
        self._pool = urllib3.HTTPSConnectionPool(
            "127.0.0.1", port, ssl_context=tls, timeout=60, retries=False, maxsize=4
        )
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=self._follow, args=(kind,), daemon=True) for kind in kinds]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        for thread in self._threads:
            thread.join()
        self._pool.close()

    def _follow(self, kind):
        known, revision, whole = {}, 0, False
        while True:
            last_round = self._stopped.is_set()
            with suppress(urllib3.exceptions.HTTPError, KeyError):
                revision = revision if whole else self._list(kind, known, revision)
                whole = True
                for event in self._watch(kind, revision):
                    if not (whole := event["type"] != "ERROR"):
                        self.gaps += 1
                        break
                    revision = int(event["object"]["metadata"]["resourceVersion"])
                    self._note(kind, known, event["object"], event["type"] != "DELETED", revision)
            if last_round:
                return
            self._stopped.wait(0.05)

    def _list(self, kind, known, last_seen):
        listed = self._pool.request("GET", path(kind)).json()
        items = {item["metadata"]["uid"]: item for item in listed["items"]}
        for uid in known.keys() - items:
            self._note(kind, known, known[uid], False, last_seen)
        for uid, item in items.items():
            if uid not in known or known[uid]["metadata"] != item["metadata"]:
                self._note(kind, known, item, True, int(item["metadata"]["resourceVersion"]))
        return int(listed["metadata"]["resourceVersion"])

    def _watch(self, kind, revision):
        url = f"{path(kind)}?watch=1&timeoutSeconds=1&resourceVersion={revision}"
        response = self._pool.request("GET", url, preload_content=False)
        return (json.loads(line) for line in response if response.status == 200)

    def _note(self, kind, known, item, exists, revision):
        known[item["metadata"]["uid"]] = item
        if not exists:
            del known[item["metadata"]["uid"]]
        self.events.append(Event(revision, time.monotonic(), kind, exists, item))
