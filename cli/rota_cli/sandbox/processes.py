"""The sandbox's long-running processes. Each has a record on disk, and only a recorded process is ever ended."""

import os
import ssl
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import psutil
import tenacity
import urllib3

from rota_cli.errors import UserError
from rota_cli.sandbox.credentials import Credentials
from rota_cli.sandbox.folder import Folder

START_TIMEOUT_SECONDS = 180
_DIE_WITH_PARENT = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(1, 9)
if os.getppid() == int(sys.argv[1]):  # Else the parent has died already.
    os.execvp(sys.argv[2], sys.argv[2:])
"""
"""PR_SET_PDEATHSIG with SIGKILL. As a `preexec_fn` it could deadlock, since the parent has threads."""
_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONPATH", "OMP_NUM_THREADS")


class Component(msgspec.Struct):
    name: str
    command: list[str]
    env: dict[str, str] = {}
    ready_url: str | None = None
    ports: dict[str, int] = {}
    """By the names that the chart gives them."""
    pid: int = 0
    boot_seconds: float = 0.0
    """When the process began, counted from boot: it tells the process from a later one with the same pid."""

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(_boot_seconds(process) - self.boot_seconds) < 0.005 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def base_environment() -> dict[str, str]:
    """The little that processes get of the user's environment: no KUBECONFIG, proxy or ROTA_* setting."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


class Processes:
    def __init__(self, folder: Folder, tied: bool = False) -> None:
        """With `tied`, the kernel kills what is started here when this thread ends, however it ends."""
        self._folder = folder
        self._records = folder.state / "processes"
        self._tied = tied
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def all(self) -> dict[str, Component]:
        records = (msgspec.json.decode(path.read_bytes(), type=Component) for path in self._records.glob("*.json"))
        return {
            component.name: component
            for component in sorted(records, key=lambda record: (record.boot_seconds, record.pid))
        }

    def log(self, name: str) -> Path:
        return self._folder.logs / f"{name}.log"

    def start(self, component: Component) -> None:
        record = self._records / f"{component.name}.json"
        self._records.mkdir(exist_ok=True)
        tie = [sys.executable, "-I", "-S", "-c", _DIE_WITH_PARENT, str(os.getpid())] if self._tied else []
        with self.log(component.name).open("ab" if record.exists() else "wb") as log:
            child = self._children[component.name] = subprocess.Popen(
                [*tie, *component.command],
                env=base_environment() | component.env,
                cwd=self._folder.state,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        component.pid, component.boot_seconds = child.pid, _boot_seconds(psutil.Process(child.pid))
        record.write_bytes(msgspec.json.encode(component))

    def stop(self, component: Component, grace_seconds: float = 0) -> None:
        """End a process and all that it started."""
        if process := component.process():
            family = {process}
            with suppress(psutil.NoSuchProcess):
                if grace_seconds:
                    family.update(process.children(recursive=True))
                    process.terminate()
                    _poll(lambda: _has_ended(process), grace_seconds)
                _freeze(process, family)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            _poll(lambda: all(map(_has_ended, family)), 30)
        if child := self._children.pop(component.name, None):
            child.wait()

    def wait_until(self, what: str, condition: Callable[[], object], *needed: Component) -> None:
        """Wait for a condition, but not for one that hangs on a process that has ended."""

        def holds() -> object:
            for component in needed:
                if not component.process():
                    raise UserError(f"{component.name} ended: {self._last_words(component)}", self._see(component))
            return condition()

        if not _poll(holds, START_TIMEOUT_SECONDS):
            raise UserError(f"{what} was not ready in {START_TIMEOUT_SECONDS} s", f"See {self._folder.logs}")

    def wait_ready(self, *components: Component) -> None:
        tls = Credentials(self._folder).tls("admin")
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE  # As a kubelet's probes: it sends no secret.
        with urllib3.PoolManager(ssl_context=tls, retries=False, timeout=5) as http:
            for component in components:
                self.wait_until(component.name, partial(_answers, http, component.ready_url), *components)

    def _last_words(self, component: Component) -> str:
        return self.log(component.name).read_text(errors="replace").strip().rpartition("\n")[2][-300:]

    def _see(self, component: Component) -> str:
        return f"See {self.log(component.name)}"


def _answers(http: urllib3.PoolManager, url: str | None) -> bool:
    with suppress(urllib3.exceptions.HTTPError), warnings.catch_warnings(action="ignore"):
        return url is None or http.request("GET", url).status == 200
    return False


def _freeze(root: psutil.Process, family: set[psutil.Process]) -> None:
    """Suspend a process and its descendants, so that none starts another unseen, and add them to `family`."""
    root.suspend()
    frozen: set[psutil.Process] = set()
    while moving := set(root.children(recursive=True)) - frozen:
        frozen |= moving
        family |= moving
        for process in moving:
            with suppress(psutil.NoSuchProcess):
                process.suspend()


def _boot_seconds(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _has_ended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    return True


def _poll(condition: Callable[[], object], seconds: float) -> object:
    return tenacity.Retrying(
        retry=tenacity.retry_if_result(lambda result: not result),
        wait=tenacity.wait_exponential(multiplier=0.01, max=0.1),
        stop=tenacity.stop_after_delay(seconds),
        retry_error_callback=lambda _: False,
    )(condition)
