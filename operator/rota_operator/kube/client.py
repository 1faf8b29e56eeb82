"""Requests to the API server, with the address, certificates and token that the Kubernetes client has loaded."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, Protocol, Self

import aiohttp
import msgspec

from rota_operator.api.base import Json

REQUEST_SECONDS = 35.0
"""Longer than the slowest admission webhook may take, so that its error arrives."""
WATCH_SECONDS = 20
"""The server ends each watch after this long. One that is silent for longer is dead."""
_LARGEST_OBJECT_BYTES = 4 * 2**20
_UNANSWERED = 0


class ApiError(Exception):
    """A request failed. The message is the server's, where it answered."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def transient(self) -> bool:
        """The request itself was not judged, so sending it again may work."""
        return self.status in (_UNANSWERED, 401, 408, 409, 429, 502, 503, 504)


class Api(Protocol):
    async def call(self, method: str, path: str, body: Json | None = None, **query: str) -> Json: ...

    async def text(self, path: str, **query: str) -> str: ...


class Kube:
    def __init__(self, api_client: Any, patch_type: str = "merge") -> None:
        self._patch_type = f"application/{patch_type}-patch+json"
        self._configuration = api_client.configuration
        self._tls = api_client.rest_client.ssl_context

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls, limit=0),
            headers={"User-Agent": "rota-operator", "Accept-Encoding": "identity"},
            read_bufsize=_LARGEST_OBJECT_BYTES,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def call(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        async with self._request(method, path, body, query, aiohttp.ClientTimeout(total=REQUEST_SECONDS)) as response:
            return msgspec.json.decode(await response.read(), type=Json)

    async def text(self, path: str, **query: str) -> str:
        async with self._request("GET", path, None, query, aiohttp.ClientTimeout(total=REQUEST_SECONDS)) as response:
            return await response.text("utf-8", errors="replace")

    async def watch(self, path: str, version: str) -> AsyncIterator[Json | None]:
        """None once the server has accepted the watch, then each event."""
        query = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "1"}
        query["timeoutSeconds"] = str(WATCH_SECONDS)
        silence = aiohttp.ClientTimeout(connect=WATCH_SECONDS / 2, sock_read=WATCH_SECONDS * 1.25)
        async with self._request("GET", path, None, query, silence) as response:
            yield None
            async for line in response.content:
                yield msgspec.json.decode(line)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Json | None, query: dict[str, str], timeout: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        credentials = await self._configuration.auth_settings()
        headers = {entry["key"]: entry["value"] for entry in credentials.values()}
        headers["Content-Type"] = self._patch_type if method == "PATCH" else "application/json"
        try:
            async with self._session.request(
                method,
                self._configuration.host + path,
                params=query,
                data=None if body is None else msgspec.json.encode(body),
                headers=headers,
                timeout=timeout,
                server_hostname=self._configuration.tls_server_name,
            ) as response:
                if response.status >= HTTPStatus.BAD_REQUEST:
                    raise ApiError(response.status, await _complaint(response))
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(_UNANSWERED, f"no answer from the API server: {error!r}") from error


async def _complaint(response: aiohttp.ClientResponse) -> str:
    if response.content_type == "application/json":
        return str((await response.json()).get("message", response.reason))
    return f"{response.status} {response.reason}"
