"""Pods that run nothing, but start, report, stop and fail as workers do. `gang` counts their steps."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import msgspec
from aiohttp import web

from rota_cli.sandbox.agent.gang import Checkpoint, Gang
from rota_cli.sandbox.agent.interface import Container, Waiting, container_specs
from rota_cli.sandbox.agent.script import read_script
from rota_cli.sandbox.agent.status import is_sidecar
from rota_cli.sandbox.api import Object
from rota_operator.api.names import JOINED, PREFIX

MEMBERSHIP_ANNOTATION = f"{PREFIX}membership"


class Listed(msgspec.Struct):
    pod: str
    processes: int


class Membership(msgspec.Struct):
    """Who trains in an attempt that resizes live: see docs/worker-contract.md."""

    number: int = 0
    workers: tuple[Listed, ...] = ()


@dataclass
class Attempt:
    gang: Gang
    running: dict[str, "Worker"] = field(default_factory=dict)
    membership: int = 0


class Companion(Container):
    """Any container but the one that trains. It is done at once, or lasts as long as the worker."""

    def __init__(self, spec: Object, lasts_until: Container | None) -> None:
        super().__init__(spec)
        self._lasts_until = lasts_until

    async def start(self) -> None:
        self.started_at = time.time()
        if self._lasts_until:
            self._lasts_until.exit.add_done_callback(lambda _: self.terminate())
        else:
            self.terminate()

    def terminate(self) -> None:
        if self.running:
            self.finish(0)

    kill = terminate

    def update(self, pod: Object) -> None:
        pass


class Worker(Container):
    def __init__(self, spec: Object, pod: Object, attempt: Attempt) -> None:
        super().__init__(spec)
        self._attempt, self._gang = attempt, attempt.gang
        self._name, self._address = pod["metadata"]["name"], pod["status"]["podIP"]
        self._env, self._annotations = _environment(spec), pod["metadata"].get("annotations", {})
        self._script = read_script(pod, self._env)
        self._live = "ROTA_MEMBERSHIP_FILE" in self._env and self._script.uses_runtime
        self._timer: asyncio.TimerHandle | None = None
        self._server: asyncio.Server | None = None
        self._stopping = False

    @property
    def stall_seconds(self) -> float:
        return self._script.stall_seconds

    def speed(self, gpus: int) -> float:
        return self._script.speed(self._annotations, self._env.get("ROTA_GPU_TYPE", ""), max(gpus, 1))

    async def start(self) -> None:
        if (self._live or self._env.get("ROTA_NODE_RANK") == "0") and (port := self._env.get("ROTA_PROGRESS_PORT")):
            handler = web.Server(self._serve_progress, access_log=None, keepalive_timeout=1)
            self._server = await asyncio.get_running_loop().create_server(handler, self._address, int(port))
        self.started_at = time.time()
        self.print(f"played by the rota sandbox, from step {self._gang.steps:.0f}")
        running = self._attempt.running
        running[self._name] = self
        if self._live:
            for worker in list(running.values()):
                worker._regroup()
        elif len(running) == int(self._env.get("ROTA_NUM_NODES", 1)) and not self._gang.members:
            self._gang.form(list(running.values()), int(self._env.get("ROTA_WORLD_SIZE", 1)))
        self._follow_script()

    def update(self, pod: Object) -> None:
        annotations = pod["metadata"].get("annotations", {})
        if annotations == self._annotations or self._stopping:
            return
        try:
            self._script, self._annotations = read_script(pod, self._env), annotations
        except Waiting as error:
            self.print(error.state["message"])
        self._follow_script()
        self._gang.retime()
        self._regroup()

    def terminate(self) -> None:
        self._stopping = True
        others = [worker for worker in self._attempt.running.values() if not worker._stopping]
        if not self._live or self not in self._gang.members:
            self._save_and_stop()
        elif others:  # A membership without this pod may yet come.
            self._after(float(self._env.get("ROTA_LEAVE_SECONDS", 10)), self._save_and_stop)
        else:
            for worker in self._attempt.running.values():
                worker._save_and_stop()

    def kill(self) -> None:
        self._end(137)

    def complete(self) -> None:
        self.print(self._script.log or f"ended at step {self._gang.steps:.0f}")
        self._end(self._script.exit_code, self._script.reason)

    def flush(self) -> None:
        if self.running and self._gang.is_stepping and time.time() - self.log[-1][0] >= 1:
            self.print(f"step {math.floor(self._gang.steps)}")

    def _regroup(self) -> None:
        """Put this pod's membership in force, once all whom it lists are up."""
        attempt, membership = self._attempt, Membership()
        with suppress(KeyError, msgspec.DecodeError):
            membership = msgspec.json.decode(self._annotations[MEMBERSHIP_ANNOTATION], type=Membership)
        listed = {worker.pod: worker.processes for worker in membership.workers}
        if self._live and membership.number > attempt.membership and listed and listed.keys() <= attempt.running.keys():
            leavers = [w for name, w in attempt.running.items() if name not in listed and w in self._gang.members]
            attempt.membership = membership.number
            self._gang.form([attempt.running[name] for name in listed], sum(listed.values()))
            for leaver in leavers:
                leaver._end(1)

    def _save_and_stop(self) -> None:
        self._leave_gang()
        self.print(f"SIGTERM: saving step {self._gang.steps:.0f}")
        self._after(self._script.shutdown_seconds, lambda: self._end(self._script.shutdown_exit_code))

    def _leave_gang(self) -> None:
        if self in self._gang.members:
            self._gang.halt()

    def _follow_script(self) -> None:
        if self._script.run_seconds is not None and self.started_at:
            self._after(self.started_at + self._script.run_seconds - time.time(), self.complete)
        elif self._timer:
            self._timer.cancel()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def _end(self, code: int, reason: str = "") -> None:
        self._leave_gang()
        self._attempt.running.pop(self._name, None)
        if self._timer:
            self._timer.cancel()
        if self._server:
            self._server.close()
        self.finish(code, reason, JOINED if self._live and not code else "")

    async def _serve_progress(self, _: web.BaseRequest) -> web.Response:
        gang = self._gang
        metrics: dict[str, float] = {"rota_steps_completed": math.floor(gang.steps)}
        if gang.total_steps < math.inf:
            metrics["rota_steps_total"] = gang.total_steps
        if self._attempt.membership and self in gang.members:
            metrics["rota_membership"] = self._attempt.membership
        if gang.is_stepping:
            metrics["rota_steps_per_second"] = gang.speed
        return web.Response(
            text="".join(f"{name} {value}\n" for name, value in (metrics | self._script.metrics).items())
        )


class PlayedRuntime:
    def __init__(self) -> None:
        self._checkpoints: defaultdict[str, Checkpoint] = defaultdict(Checkpoint)
        self._attempts: WeakValueDictionary[tuple[str, str], Attempt] = WeakValueDictionary()

    async def prepare(self, pod: Object) -> dict[str, Container]:
        main = max(pod["spec"]["containers"], key=lambda spec: "ROTA_JOB_UID" in _environment(spec))
        script = read_script(pod, _environment(main))
        if script.waiting:
            raise Waiting(script.waiting, script.log or f'scripted for the image "{main["image"]}"')
        if script.start_seconds:
            await asyncio.sleep(script.start_seconds)
        worker = Worker(main, pod, self._attempt(pod, _environment(main)))
        containers: dict[str, Container] = {}
        for spec in container_specs(pod):
            lasts = spec in pod["spec"]["containers"] or is_sidecar(spec)
            containers[spec["name"]] = Companion(spec, worker if lasts else None)
        return containers | {main["name"]: worker}

    def discard(self, pod: Object) -> None:
        self._checkpoints.pop(pod["metadata"]["uid"], None)

    def _attempt(self, pod: Object, env: dict[str, str]) -> Attempt:
        job = env.get("ROTA_JOB_UID", pod["metadata"]["uid"])
        key = (job, env.get("ROTA_ATTEMPT", ""))
        attempt = self._attempts.get(key)
        if attempt is None or (attempt.gang.halted and not attempt.running):
            gang = Gang(float(env.get("ROTA_STEPS", math.inf)), self._checkpoints[job])
            attempt = self._attempts[key] = Attempt(gang)
        return attempt


def _environment(spec: Object) -> dict[str, str]:
    return {variable["name"]: variable["value"] for variable in spec.get("env", []) if "value" in variable}
