"""Keeps a Store equal to one kind of object on the API server, and knows when it might not be."""

import asyncio
import logging
from http import HTTPStatus
from typing import Any

from tenacity import before_sleep_log, retry, retry_if_exception_type, wait_exponential

from rota_operator.kube import paths
from rota_operator.kube.client import ApiError, Kube
from rota_operator.view.store import Store

PAGE_SIZE = 500
AUDIT_SECONDS = 60.0

log = logging.getLogger(__name__)
_until_it_works = retry(
    retry=retry_if_exception_type(Exception),
    wait=wait_exponential(0.1, max=5),
    before_sleep=before_sleep_log(log, logging.WARNING),
)


class Mirror:
    def __init__(self, kube: Kube, path: str, store: Store[Any]) -> None:
        self._kube = kube
        self._path = path
        self._store = store
        self._version: str | None = None

    async def follow(self) -> None:
        """List, then watch for ever."""
        while True:
            await self._watch()

    async def audit(self) -> None:
        """For a kind that kopf watches. It says neither when its list is complete nor what was deleted in a gap."""
        while True:
            await self._compare()
            await asyncio.sleep(AUDIT_SECONDS)

    @_until_it_works
    async def _compare(self) -> None:
        with self._store.stale_on_error():
            await self._list()
            self._store.mark_fresh()

    @_until_it_works
    async def _watch(self) -> None:
        with self._store.stale_on_error():
            if not (self._version or await self._is_served()):
                self._store.mark_fresh()
                await asyncio.sleep(AUDIT_SECONDS)
                return
            version = self._version = self._version or await self._list()
            try:
                await self._stream(version)
            except ApiError as error:
                # 410: the history is gone. 504: the server is behind this version, as after a restore.
                if error.status in (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT):
                    self._version = None
                raise

    async def _is_served(self) -> bool:
        try:
            if self._path.startswith(paths.DRA):
                await self._kube.call("GET", self._path, None, limit="1")
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return False
        return True

    async def _stream(self, version: str) -> None:
        async for event in self._kube.watch(self._path, version):
            if event is None:
                self._store.mark_fresh()
            elif event["type"] == "ERROR":
                raise ApiError(event["object"].get("code", 0), f"{self._path}: {event['object'].get('message')}")
            else:
                self._store.apply(event["type"], event["object"])
                self._version = event["object"]["metadata"]["resourceVersion"]

    async def _list(self) -> str:
        with self._store.listing() as take:
            query = {"limit": str(PAGE_SIZE)}
            while True:
                page = await self._kube.call("GET", self._path, None, **query)
                take(page["items"])
                if not page["metadata"].get("continue"):
                    return str(page["metadata"]["resourceVersion"])
                query["continue"] = page["metadata"]["continue"]
