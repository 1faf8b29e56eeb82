"""`--run-pods`: containers' commands as local processes, with the pod's environment and volumes but no image."""

import asyncio
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from rota_cli.sandbox.agent.interface import Container, Runtime, Waiting, container_specs
from rota_cli.sandbox.agent.script import ANNOTATION
from rota_cli.sandbox.api import Api, Object
from rota_cli.sandbox.containers import Launch, LocalPod, MissingSource
from rota_cli.sandbox.folder import Folder
from rota_cli.sandbox.ports import free_ports
from rota_cli.sandbox.processes import base_environment

_LINE_BYTES = 2**16


class Process(Container):
    def __init__(self, spec: Object, pod: LocalPod, launch: Launch, log_file: Path, message_file: Path) -> None:
        super().__init__(spec)
        self._pod, self._launch, self._log_file, self._message_file = pod, launch, log_file, message_file

    async def start(self) -> None:
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "rota_cli.sandbox.agent.reaper", *self._launch.command),
            env=self._launch.env,
            cwd=self._launch.working_folder,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        self.started_at = time.time()
        self._reader = asyncio.create_task(self._read_to_the_end())

    def terminate(self) -> None:
        with suppress(ProcessLookupError):
            self._process.terminate()

    def kill(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def update(self, pod: Object) -> None:
        self._pod.refresh(pod)

    async def _read_to_the_end(self) -> None:
        assert self._process.stdout
        unfinished = b""
        with self._log_file.open("ab", buffering=0) as file:
            while chunk := await self._process.stdout.read(_LINE_BYTES):
                file.write(chunk)
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                if len(unfinished) > _LINE_BYTES:
                    lines, unfinished = [*lines, unfinished], b""
                for line in lines:
                    self.print(line.decode(errors="replace"))
        if unfinished:
            self.print(unfinished.decode(errors="replace"))
        code, message = await self._process.wait(), ""
        with suppress(OSError), self._message_file.open(errors="replace") as written:
            message = written.read(4096)
        self.finish(code if code >= 0 else 128 - code, message=message)


class LocalRuntime:
    def __init__(self, folder: Folder, played: Runtime) -> None:
        self._folder, self._played = folder, played
        self._api, self._image_folder = Api(folder), Path(folder.config().image_folder)
        self._ports, self._rendezvous = free_ports(), dict[tuple[str, str, str], str]()

    async def prepare(self, pod: Object) -> dict[str, Container]:
        """A pod is played if it has a script, or leaves a command to its image."""
        specs = container_specs(pod)
        if ANNOTATION in pod["metadata"].get("annotations", {}) or not all("command" in spec for spec in specs):
            return await self._played.prepare(pod)
        local = LocalPod(pod, self._api, self._scratch(pod), self._folder.volumes, partial(self._localize, pod))
        try:
            return {spec["name"]: self._process(local, spec) for spec in specs}
        except MissingSource as error:
            raise Waiting("CreateContainerConfigError", str(error)) from None

    def discard(self, pod: Object) -> None:
        self._played.discard(pod)
        shutil.rmtree(self._scratch(pod), ignore_errors=True)

    def _scratch(self, pod: Object) -> Path:
        return self._folder.state / "pods" / str(pod["metadata"]["uid"])

    def _process(self, local: LocalPod, spec: Object) -> Process:
        metadata = local.pod["metadata"]
        home = local.scratch / f".{spec['name']}"
        home.mkdir(parents=True, exist_ok=True)
        message_file = home / "termination-log"
        command, env, working_folder = local.launch(spec, {spec["terminationMessagePath"]: str(message_file)})
        inherited = base_environment()
        machine = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), inherited.get("PATH", os.defpath)]),
            "HOME": str(home),
            "HOSTNAME": local.pod["spec"].get("hostname", metadata["name"]),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",  # The GPUs are virtual, so workers train on the CPU.
            "GLOO_SOCKET_IFNAME": "lo",
        }
        if working_folder is None or not working_folder.is_dir():
            working_folder = self._image_folder
        log_file = self._folder.logs / "pods" / f"{metadata['namespace']}_{metadata['name']}_{spec['name']}.log"
        log_file.parent.mkdir(exist_ok=True)
        return Process(spec, local, Launch(command, inherited | machine | env, working_folder), log_file, message_file)

    def _localize(self, pod: Object, name: str, text: str) -> str:
        """Peers' names lead to loopback. torch listens on all addresses, so each gang needs a port of its own."""
        namespace, subdomain = pod["metadata"]["namespace"], pod["spec"].get("subdomain")
        gang = subdomain or pod["metadata"]["uid"]

        def port(wanted: str) -> str:
            key = (namespace, gang, wanted)
            return self._rendezvous.get(key) or self._rendezvous.setdefault(key, str(next(self._ports)))

        if name.endswith("MASTER_PORT"):
            return port(text)
        peer = rf"[a-z\d-]+\.{gang}(?:\.{namespace}(?:\.svc(?:\.cluster\.local)?)?)?(?![\w.-])(?::(\d+))?"
        return re.sub(peer, lambda found: f"127.0.0.1:{port(found[1])}" if found[1] else "127.0.0.1", text)
