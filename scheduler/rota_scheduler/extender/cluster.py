"""The two objects that an extender follows in the Kubernetes API. It keeps no other state, so replicas agree."""

import asyncio
import logging
import os
import ssl
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from kubernetes.aio import client, config
from tenacity import before_sleep_log, retry, retry_if_exception_type, wait_random

from rota_scheduler.extender.credentials import SECRET, Credentials
from rota_scheduler.extender.room import CONFIG_MAP, Room

WATCH_SECONDS = 30
"""Each watch starts from the present state and ends after this long, so a silent one is found out."""

log = logging.getLogger(__name__)
Object = dict[str, Any]
Observer = Callable[[Object | None], Awaitable[None]]
"""Is told each state of an object, and None when it is gone or out of sight."""


class Cluster:
    def __init__(self, namespace: str) -> None:
        self.room: Room | None = None
        """None while it can't be known."""
        self.credentials: Credentials | None = None
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.minimum_version = ssl.TLSVersion.TLSv1_3
        self._namespace = namespace

    async def follow(self) -> None:
        if "KUBECONFIG" in os.environ:
            await config.load_kube_config()
        else:
            config.load_incluster_config()
        async with client.ApiClient() as api:
            self._core = client.CoreV1Api(api)
            await asyncio.gather(
                self._follow(self._core.list_namespaced_secret_without_preload_content, SECRET, self._see_secret),
                self._follow(self._core.list_namespaced_config_map_without_preload_content, CONFIG_MAP, self._see_room),
            )

    async def _follow(self, watch: Any, name: str, see: Observer) -> None:
        while True:
            await self._watch(watch, name, see)

    @retry(
        wait=wait_random(0.5, 2), retry=retry_if_exception_type(), before_sleep=before_sleep_log(log, logging.WARNING)
    )
    async def _watch(self, watch: Any, name: str, see: Observer) -> None:
        span = {"timeout_seconds": WATCH_SECONDS, "_request_timeout": WATCH_SECONDS + 10.0}
        try:
            response = await watch(self._namespace, field_selector=f"metadata.name={name}", watch=True, **span)
            async with response:
                response.raise_for_status()
                async for line in response.content:
                    await see(_object_of(line))
        except Exception:
            await see(None)
            raise

    async def _see_room(self, config_map: Object | None) -> None:
        self.room = Room.from_data(config_map.get("data", {})) if config_map else None

    async def _see_secret(self, secret: Object | None) -> None:
        if secret is None:
            return
        now = datetime.now(UTC)
        found = Credentials.from_data(secret.get("data", {}))
        if found and found != self.credentials:
            found.serve_with(self.tls)
            self.credentials = found
        if found is None or found.due(now):
            await self._renew(secret | {"data": Credentials.issue(now).to_data()})

    async def _renew(self, secret: Object) -> None:
        """The resourceVersion lets one of the replicas win, and the watch brings its credentials to all."""
        replace = self._core.replace_namespaced_secret_without_preload_content
        async with await replace(SECRET, self._namespace, secret, _request_timeout=10.0) as response:
            if response.status != 409:
                response.raise_for_status()
                log.info("issued new credentials")


def _object_of(line: bytes) -> Object | None:
    event = msgspec.json.decode(line)
    found: Object = event["object"]
    if event["type"] == "ERROR":
        raise ConnectionError(found.get("message"))
    return None if event["type"] == "DELETED" else found
