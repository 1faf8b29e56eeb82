"""The part of a kubelet's API that `kubectl logs` needs. Only holders of a sandbox certificate can connect."""

import asyncio
import datetime
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from aiohttp import web

from rota_cli.sandbox.agent.interface import Container, timestamp
from rota_cli.sandbox.agent.kubelet import Kubelet
from rota_cli.sandbox.credentials import Credentials
from rota_cli.sandbox.folder import Folder

_FOLLOW_SECONDS = 0.1


async def serve(folder: Folder, kubelet: Kubelet) -> None:
    application = web.Application()
    application.router.add_get("/healthz", _health)
    application.router.add_get("/containerLogs/{namespace}/{pod}/{container}", partial(_logs, kubelet))
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
    await runner.setup()
    tls = Credentials(folder).tls("server", ssl.Purpose.CLIENT_AUTH)
    await web.TCPSite(runner, "127.0.0.1", folder.config().kubelet_port, ssl_context=tls).start()


async def _health(_: web.Request) -> web.Response:
    return web.Response(text="ok")


async def _logs(kubelet: Kubelet, request: web.Request) -> web.StreamResponse:
    namespace, pod, name = request.match_info.values()
    life = kubelet.find(namespace, pod)
    container = life.containers.get(name) if life else None
    if container is None or container.started_at is None:
        raise web.HTTPBadRequest(text=f'container "{name}" in pod "{pod}" is waiting to start')
    if request.query.get("previous") == "true":
        raise web.HTTPBadRequest(text=f'previous terminated container "{name}" in pod "{pod}" not found')
    reply = web.StreamResponse(headers={"Content-Type": "text/plain"})
    with suppress(ConnectionError):
        await reply.prepare(request)
        await _stream(container, request.query, reply)
    return reply


async def _stream(container: Container, query: Mapping[str, str], reply: web.StreamResponse) -> None:
    container.flush()
    sent = max(container.lines_written - int(query["tailLines"]), 0) if "tailLines" in query else 0
    bytes_left, since = int(query.get("limitBytes", 2**62)), _since(query)
    stamped = query.get("timestamps") == "true"
    while True:
        follow = query.get("follow") == "true" and container.running
        fresh = list(container.log)[sent - container.lines_written :] if sent < container.lines_written else []
        sent = container.lines_written
        lines = (f"{timestamp(at, 'microseconds')} {line}" if stamped else line for at, line in fresh if at >= since)
        content = "".join(f"{line}\n" for line in lines).encode()[:bytes_left]
        bytes_left -= len(content)
        await reply.write(content)
        if not (follow and bytes_left):
            return
        await asyncio.wait([container.exit], timeout=_FOLLOW_SECONDS)
        container.flush()


def _since(query: Mapping[str, str]) -> float:
    if "sinceTime" in query:
        return datetime.datetime.fromisoformat(query["sinceTime"]).timestamp()
    return time.time() - int(query["sinceSeconds"]) if "sinceSeconds" in query else 0
