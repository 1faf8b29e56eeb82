"""A stand-in for a machine: Linux namespaces with no way out to the host's network, sysctls or other cgroups."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
from tenacity import retry, stop_after_delay, wait_fixed

from e2e.kubelets.cluster import run

CGROUPS = Path("/sys/fs/cgroup")
_NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup")
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}


def _own_cgroups():
    """This process's folder in each cgroup v1 hierarchy, by the hierarchy's mount options."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {options: CGROUPS / options.removeprefix("name=") / path[1:] for _, options, path in lines if options}


class Machine:
    """All its processes end when it is closed, or when this process dies."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder / name
        self.folder.mkdir()
        own = _own_cgroups()
        self._cgroups = [parent / f"rota-e2e-{os.getpid()}-{name}" for parent in own.values()]
        self._hierarchies = list(own)
        self._daemons = []

    def __enter__(self):
        for cgroup in self._cgroups:
            cgroup.mkdir()
            for inherited in ("cpuset.cpus", "cpuset.mems"):
                if (cgroup / inherited).exists():
                    (cgroup / inherited).write_text((cgroup.parent / inherited).read_text())
        boot = ("bash", Path(__file__).with_name("boot.sh"), self.name, self.folder, *self._hierarchies)
        command = ("unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", *boot)
        self._unshare = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **self._joining())
        if self._unshare.stdout.readline() != b"booted\n":
            self.__exit__()
            raise RuntimeError(f"the namespaces of {self.name} could not be set up")
        self.pid = self._unshare.children()[0].pid
        return self

    def __exit__(self, *_):
        self._unshare.communicate()
        for daemon in self._daemons:
            daemon.wait()
        self._remove_cgroups()

    @property
    def network(self):
        """Runs a command on this machine's network, with the host's files and processes."""
        return ("nsenter", f"--target={self.pid}", "--net")

    def run(self, *command):
        return run("nsenter", f"--target={self.pid}", *_NAMESPACES, *command, **self._joining())

    def start(self, program, *arguments, **flags):
        words = [str(program), *arguments, *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())]
        with (self.folder / f"{Path(program).name}.log").open("w") as log:
            command = ("nsenter", f"--target={self.pid}", *_NAMESPACES, *words)
            self._daemons.append(
                subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._joining())
            )

    def _joining(self):
        def join():
            for cgroup in self._cgroups:
                (cgroup / "cgroup.procs").write_text("0")

        return {"preexec_fn": join, "env": _ENVIRONMENT, "start_new_session": True}

    @retry(stop=stop_after_delay(60), wait=wait_fixed(0.2), reraise=True)
    def _remove_cgroups(self):
        for cgroup in self._cgroups:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                with suppress(FileNotFoundError):
                    Path(folder).rmdir()
