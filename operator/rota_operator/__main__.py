"""`python -m rota_operator`: kopf owns the process and watches rota's resources; its handlers only feed the view.

They are `on.event` handlers, since kopf's other kinds write annotations or finalizers on every object.
"""

import asyncio
import gc
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import kopf
import uvloop
from kubernetes.aio import client, config

from rota_operator.api.base import Model, Resource
from rota_operator.api.names import GROUP, VERSION
from rota_operator.api.resources import GPUType, Queue, ThroughputProfile
from rota_operator.clock import wall_clock
from rota_operator.control import Control
from rota_operator.health import Health
from rota_operator.kube import paths
from rota_operator.kube.client import WATCH_SECONDS, Kube
from rota_operator.kube.election import Election, Fenced
from rota_operator.kube.mirror import Mirror
from rota_operator.progress.report import ReportReader
from rota_operator.settings import Settings
from rota_operator.view.cluster import View
from rota_scheduler import logs
from rota_scheduler.extender.client import ExtenderClient

WATCHED_BY_KOPF: tuple[type[Resource], ...] = (Queue, GPUType, ThroughputProfile)
"""TrainingJobs, like pods and nodes, come by the thousand. A `Mirror` follows those for far less CPU time than kopf."""


def _handlers(view: View) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)

    async def feed(*, event: Any, param: Any = None, **_: Any) -> None:
        param.apply(event["type"], event["object"])

    for kind in WATCHED_BY_KOPF:
        store = view.stores[paths.custom(kind)]
        kopf.on.event(GROUP, VERSION, kind.plural, id=kind.plural, param=store, registry=registry)(feed)
    return registry


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS * 1.25
    settings.queueing.idle_timeout = 0.5
    return settings


async def _operate(view: View, settings: Settings) -> None:
    if "KUBECONFIG" in os.environ:
        await config.load_kube_config()
    else:
        config.load_incluster_config()
    async with (
        client.ApiClient() as api_client,
        Kube(api_client) as kube,
        ExtenderClient(settings.extender_url, api_client, settings.system_namespace) as planner,
        ReportReader() as read,
    ):
        election = Election(kube, settings.system_namespace, settings.pod_name)
        health = Health(view, settings, lease_trouble=lambda: election.trouble)
        async with health.served():
            while True:
                async with _following(kube, view):
                    await election.win()
                # Fresh lists, since a watch may not yet show the last leader's writes. What is known is not read again.
                async with _following(kube, view):
                    control = Control(Fenced(kube, election), view, planner, read, settings, wall_clock)
                    await election.lead(control.run(health))
                view.job_store.clear()  # What was decided but not stored ends with the term.


@asynccontextmanager
async def _following(kube: Kube, view: View) -> AsyncIterator[None]:
    audited = {paths.custom(kind) for kind in WATCHED_BY_KOPF}
    async with asyncio.TaskGroup() as tasks:
        mirrors = []
        for path, store in view.stores.items():
            store.fresh, mirror = False, Mirror(kube, path, store)
            mirrors.append(tasks.create_task(mirror.audit() if path in audited else mirror.follow()))
        yield
        for task in mirrors:
            task.cancel()


async def _serve(settings: Settings) -> None:
    view, stop = View(settings), asyncio.Event()
    registry = _handlers(view)
    operating = asyncio.create_task(_operate(view, settings))
    operating.add_done_callback(lambda _: stop.set())

    @kopf.on.cleanup(registry=registry)
    async def stop_writing(**_: Any) -> None:
        operating.cancel()
        await asyncio.wait([operating])

    await kopf.operator(registry=registry, settings=_kopf_settings(), standalone=True, clusterwide=True, stop_flag=stop)
    with suppress(asyncio.CancelledError):
        await operating


def main() -> None:
    settings = Settings()
    logs.configure(settings.log_level)
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    for model in Model.__subclasses__():
        model.model_rebuild()  # Now, and not while the first job waits.
    # The view is many small objects without cycles. By default the collector would walk it again and again.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    uvloop.run(_serve(settings))


if __name__ == "__main__":
    main()
