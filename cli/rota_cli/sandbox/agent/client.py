"""The agent's side of the API server: watches and writes that outlast its restarts."""

import logging
from collections.abc import Callable

import aiohttp
import msgspec
import tenacity

from rota_cli.sandbox.api import Object, path
from rota_cli.sandbox.credentials import Credentials
from rota_cli.sandbox.folder import Folder

Handler = Callable[[Object, bool], None]
"""Takes an object, and whether it still exists."""

_log = logging.getLogger(__name__)
_until_it_works = tenacity.retry(
    retry=tenacity.retry_if_exception_type(aiohttp.ClientError),
    wait=tenacity.wait_exponential(multiplier=0.05, max=1),
    before_sleep=tenacity.before_sleep_log(_log, logging.WARNING),
)


class Client:
    def __init__(self, folder: Folder) -> None:
        self._session = aiohttp.ClientSession(
            f"https://127.0.0.1:{folder.config().api_port}",
            connector=aiohttp.TCPConnector(ssl=Credentials(folder).tls("admin"), limit=32),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**22,  # A watch event is one line.
        )

    @_until_it_works
    async def write(self, method: str, url: str, body: Object) -> None:
        """It is no error if the object is gone, was replaced or already exists."""
        content_type = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": content_type}
        async with self._session.request(method, url, data=msgspec.json.encode(body), headers=headers) as reply:
            answer = await reply.read()
            if reply.status == 429 or reply.status >= 500:
                reply.raise_for_status()
            if reply.status >= 400 and reply.status not in (404, 409):
                _log.warning("%s %s: %s", method, url, answer.decode())

    async def follow(self, kind: str, handle: Handler, fields: str = "") -> None:
        known: dict[str, Object] = {}
        while True:
            await self._list_and_watch(kind, handle, {"fieldSelector": fields}, known)

    @_until_it_works
    async def _list_and_watch(
        self, kind: str, handle: Handler, query: dict[str, str], known: dict[str, Object]
    ) -> None:
        def see(item: Object, exists: bool) -> None:
            known[item["metadata"]["uid"]] = {"metadata": {key: item["metadata"][key] for key in ("uid", "name")}}
            if not exists:
                del known[item["metadata"]["uid"]]
            handle(item, exists)

        async with self._session.get(path(kind), params=query, raise_for_status=True) as reply:
            listing = msgspec.json.decode(await reply.read())
        for uid in known.keys() - {item["metadata"]["uid"] for item in listing["items"]}:
            see(known[uid], False)
        for item in listing["items"]:
            see(item, True)

        query = query | {"watch": "true", "resourceVersion": listing["metadata"]["resourceVersion"]}
        async with self._session.get(path(kind), params=query, raise_for_status=True) as reply:
            async for line in reply.content:
                event = msgspec.json.decode(line)
                if event["type"] == "ERROR":
                    return
                see(event["object"], event["type"] != "DELETED")
