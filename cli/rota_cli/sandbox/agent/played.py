"""Pods that run nothing. Their steps are worked out from the clock, so thousands of them cost no CPU."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from aiohttp import web

from rota_cli.sandbox.agent.interface import Container, Waiting, container_specs
from rota_cli.sandbox.agent.script import read_script
from rota_cli.sandbox.agent.status import is_sidecar
from rota_cli.sandbox.api import Object


@dataclass
class Checkpoint:
    steps: float = 0.0


class Gang:
    """One attempt's workers. They make steps while all are up, at the pace of the slowest."""

    def __init__(self, size: int, total_steps: float, checkpoint: Checkpoint) -> None:
        self.total_steps, self.speed = total_steps, 0.0
        self._size, self._checkpoint = size, checkpoint
        self._members: list[Worker] = []
        self._since = math.inf
        self._finish: asyncio.TimerHandle | None = None

    @property
    def steps(self) -> float:
        return min(self._checkpoint.steps + max(time.monotonic() - self._since, 0) * self.speed, self.total_steps)

    @property
    def is_stepping(self) -> bool:
        return self._since <= time.monotonic()

    def join(self, worker: "Worker") -> None:
        self._members.append(worker)
        if len(self._members) == self._size:
            self._since = time.monotonic() + max(member.script.stall_seconds for member in self._members)
            self.retime()

    def retime(self) -> None:
        if self._since < math.inf:
            self._save(max(self._since, time.monotonic()))
            self.speed = min(member.speed for member in self._members)
            if self.speed and self.total_steps < math.inf:
                seconds = self._since - time.monotonic() + (self.total_steps - self.steps) / self.speed
                self._finish = asyncio.get_running_loop().call_later(seconds, self._complete)

    def halt(self) -> None:
        """One worker is stopping. The others hang, as they would in a collective."""
        if self._since < math.inf:
            self._save(math.inf)
            self._checkpoint.steps = math.floor(self._checkpoint.steps)
        self._size = 0

    def _save(self, resume_at: float) -> None:
        self._checkpoint.steps, self._since = self.steps, resume_at
        if self._finish:
            self._finish.cancel()

    def _complete(self) -> None:
        self._checkpoint.steps = self.total_steps
        for member in self._members:
            member.end_as_scripted()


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
    def __init__(self, spec: Object, pod: Object, gang: Gang) -> None:
        super().__init__(spec)
        self._env, self._gang, self._address = _environment(spec), gang, pod["status"]["podIP"]
        self._annotations = pod["metadata"].get("annotations", {})
        self.script = read_script(pod, self._env)
        self._timer: asyncio.TimerHandle | None = None
        self._server: asyncio.Server | None = None
        self._stopping = False

    @property
    def speed(self) -> float:
        return self.script.speed(self._annotations, self._env)

    async def start(self) -> None:
        if self._env.get("ROTA_NODE_RANK") == "0" and (port := self._env.get("ROTA_PROGRESS_PORT")):
            handler = web.Server(self._serve_progress, access_log=None, keepalive_timeout=1)
            self._server = await asyncio.get_running_loop().create_server(handler, self._address, int(port))
        self.started_at = time.time()
        self.print(f"played by the rota sandbox, at {self.speed:.4g} steps a second from step {self._gang.steps:.0f}")
        self._gang.join(self)
        self._follow_script()

    def update(self, pod: Object) -> None:
        annotations = pod["metadata"].get("annotations", {})
        if annotations == self._annotations or self._stopping:
            return
        try:
            self.script, self._annotations = read_script(pod, self._env), annotations
        except Waiting as error:
            self.print(error.state["message"])
        self._gang.retime()
        self._follow_script()

    def terminate(self) -> None:
        self._stopping = True
        self._gang.halt()
        self.print(f"SIGTERM: saving step {self._gang.steps:.0f}")
        self._after(self.script.shutdown_seconds, lambda: self._end(self.script.shutdown_exit_code))

    def kill(self) -> None:
        self._end(137)

    def end_as_scripted(self) -> None:
        self._gang.halt()
        self.print(self.script.log or f"ended at step {self._gang.steps:.0f}")
        self._end(self.script.exit_code, self.script.reason)

    def flush(self) -> None:
        if self.running and self._gang.is_stepping and time.time() - self.log[-1][0] >= 1:
            self.print(f"step {math.floor(self._gang.steps)}")

    def _follow_script(self) -> None:
        if self.script.run_seconds is not None and self.started_at:
            self._after(self.started_at + self.script.run_seconds - time.time(), self.end_as_scripted)
        elif self._timer:
            self._timer.cancel()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, action)

    def _end(self, code: int, reason: str = "") -> None:
        self._gang.halt()
        if self._timer:
            self._timer.cancel()
        if self._server:
            self._server.close()
        self.finish(code, reason)

    async def _serve_progress(self, _: web.BaseRequest) -> web.Response:
        gang = self._gang
        metrics: dict[str, float] = {"rota_steps_completed": math.floor(gang.steps)}
        if gang.total_steps < math.inf:
            metrics["rota_steps_total"] = gang.total_steps
        if gang.is_stepping:
            metrics["rota_steps_per_second"] = gang.speed
        return web.Response(
            text="".join(f"{name} {value}\n" for name, value in (metrics | self.script.metrics).items())
        )


class PlayedRuntime:
    def __init__(self) -> None:
        self._checkpoints: defaultdict[str, Checkpoint] = defaultdict(Checkpoint)
        self._gangs: WeakValueDictionary[tuple[str, str], Gang] = WeakValueDictionary()

    async def prepare(self, pod: Object) -> dict[str, Container]:
        main = max(pod["spec"]["containers"], key=lambda spec: "ROTA_JOB_UID" in _environment(spec))
        script = read_script(pod, _environment(main))
        if script.waiting:
            raise Waiting(script.waiting, script.log or f'scripted for the image "{main["image"]}"')
        if script.start_seconds:
            await asyncio.sleep(script.start_seconds)
        worker = Worker(main, pod, self._gang(_environment(main)))
        containers: dict[str, Container] = {}
        for spec in container_specs(pod):
            lasts = spec in pod["spec"]["containers"] or is_sidecar(spec)
            containers[spec["name"]] = Companion(spec, worker if lasts else None)
        return containers | {main["name"]: worker}

    def discard(self, pod: Object) -> None:
        pass

    def _gang(self, env: dict[str, str]) -> Gang:
        job = env.get("ROTA_JOB_UID")
        checkpoint = self._checkpoints[job] if job else Checkpoint()
        gang = Gang(int(env.get("ROTA_NUM_NODES", 1)), float(env.get("ROTA_STEPS", math.inf)), checkpoint)
        return self._gangs.setdefault((job, env.get("ROTA_ATTEMPT", "")), gang) if job else gang


def _environment(spec: Object) -> dict[str, str]:
    return {variable["name"]: variable["value"] for variable in spec.get("env", []) if "value" in variable}
