"""A real extender process with no cluster, on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import psutil
import pytest
from tenacity import retry, stop_after_delay, wait_fixed

from rota_cli.sandbox.ports import free_ports

patiently = retry(stop=stop_after_delay(120), wait=wait_fixed(0.05), reraise=True)


@dataclass
class Extender:
    process: psutil.Popen
    port: int
    http: httpx.Client

    @patiently
    def planner(self):
        """The planner's process, once it is ready."""
        self.http.get("/readyz").raise_for_status()
        (child,) = self.process.children()
        return child


@contextmanager
def running(**settings):
    port = next(free_ports())
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ROTA_")}
    environment |= {f"ROTA_{name.upper()}": str(value) for name, value in {"hook_port": port, **settings}.items()}
    command = [sys.executable, "-m", "rota_scheduler.extender"]
    with (
        psutil.Popen(command, env=environment, stdin=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        try:
            extender = Extender(process, port, http)
            extender.planner()
            yield extender
        finally:
            if process.poll() is None:
                process.terminate()


@pytest.fixture(scope="package")
def extender():
    with running() as started:
        yield started
