"""The loops that act on the cluster. Only the leader runs them; cancelling `run` stops every write."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime

from rota_operator import metrics
from rota_operator.autoscaling.placeholders import Placeholders
from rota_operator.clock import Clock, since
from rota_operator.cycle import Cycle, Planner
from rota_operator.health import Health
from rota_operator.kube.client import Api, ApiError
from rota_operator.progress.probing import Prober
from rota_operator.progress.tracking import ReadReport, Tracker
from rota_operator.settings import Settings
from rota_operator.view.cluster import View
from rota_operator.writes.claims import sweep
from rota_scheduler.extender.client import ExtenderError

Chore = Callable[[datetime], Awaitable[None]]
TICK_SECONDS = 0.2
LONGEST_REST_SECONDS = 0.4

log = logging.getLogger(__name__)


class Control:
    def __init__(
        self, api: Api, view: View, planner: Planner, read: ReadReport, settings: Settings, clock: Clock
    ) -> None:
        self._view, self._clock = view, clock
        self.cycle = cycle = Cycle(api, view, planner, settings, clock)
        prober = Prober(api, view, cycle.profiles, settings.gpu_resource)
        self.chores: tuple[Chore, ...] = (
            Tracker(view, cycle.profiles, read, settings, clock).poll,
            lambda _: cycle.profiles.save(api),
            *(() if settings.observe_only else (prober.poll, lambda _: sweep(api, view))),
        )
        """Each does a bounded piece of work at every tick, except during a burst of new jobs."""
        self.duties: tuple[Chore, ...] = (
            lambda now: cycle.queue_usage.save(api, now),
            Placeholders(api, view, cycle, planner, settings).keep,
            self._inform,
        )
        """The same, without the exception."""

    async def run(self, health: Health) -> None:
        metrics.set_leader(True)
        self._view.recheck = self._view.replan = True
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._cycle(health))
                for chore in (*self.chores, *self.duties):
                    tasks.create_task(self._repeat(chore))
        finally:
            self.cycle.writer.cancel()
            metrics.set_leader(False)
            health.planned()

    async def _cycle(self, health: Health) -> None:
        view = self._view
        while True:
            view.woken.clear()
            if not view.fresh:
                await view.woken.wait()
                continue
            began = time.monotonic()
            with health.cycle_running():
                await self._once(health)
            # Events that come meanwhile are taken together, so a busy cluster can't keep the planner at full load.
            rest_seconds = min(2 * (time.monotonic() - began), LONGEST_REST_SECONDS)
            await asyncio.sleep(rest_seconds * (2 if self.cycle.writer.in_burst(self._clock()) else 1))
            await self.cycle.writer.catch_up()
            # Not `wait_for`: in Python 3.11 that swallows a cancellation which comes together with an event.
            with suppress(TimeoutError):
                async with asyncio.timeout(since(self._clock(), self.cycle.next_run_at()) + 0.001):
                    await view.woken.wait()

    async def _once(self, health: Health) -> None:
        try:
            if await self.cycle.run():
                metrics.record_cycle(True)
                health.planned()
        except Exception as error:
            metrics.record_cycle(False)
            log.error("No plan was made", extra={"error": str(error)}, exc_info=not isinstance(error, ExtenderError))

    async def _repeat(self, chore: Chore) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                if self._view.fresh and (chore in self.duties or not self.cycle.writer.in_burst(self._clock())):
                    await chore(self._clock())
            except Exception as error:
                log.warning(
                    "A chore failed",
                    extra={"error": str(error)},
                    exc_info=not isinstance(error, ApiError | ExtenderError),
                )

    async def _inform(self, now: datetime) -> None:
        self.cycle.writer.tick(now)
