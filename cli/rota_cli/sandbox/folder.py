"""The folder that holds all of one sandbox, so that any later command can find and stop it."""

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rota_cli.errors import UserError


class Config(msgspec.Struct, frozen=True):
    """What was chosen when the sandbox came up."""

    api_port: int
    kubelet_port: int
    dra: bool
    run_pods: bool
    image_folder: str
    """Stands in for container images: where pod commands run."""


@dataclass(frozen=True)
class Folder:
    root: Path

    @property
    def marker(self) -> Path:
        """Says that the entries below are a sandbox's, and so may be replaced. Commands lock it."""
        return self.root / ".rota-sandbox"

    @property
    def kubeconfig(self) -> Path:
        return self.root / "kubeconfig"

    @property
    def kubectl(self) -> Path:
        return self.root / "bin" / "kubectl"

    @property
    def state(self) -> Path:
        """Keys, etcd's data and process records. Only the owner can enter it, and it ends with the sandbox."""
        return self.root / "sandbox-state"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def volumes(self) -> Path:
        return self.root / "volumes"

    def claim(self) -> None:
        """Take the folder for a sandbox, unless that would overwrite something else's files."""
        if not self.marker.exists():
            for entry in (self.kubeconfig, self.kubectl, self.state, self.logs, self.volumes):
                if entry.exists() or entry.is_symlink():
                    raise UserError(f"{entry} exists and is not a sandbox's", "Choose another --dir")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            self.marker.touch()
        except OSError as error:
            raise UserError(f"can't write to {self.root}: {error.strerror}", "Choose another --dir") from None

    def create(self, config: Config, programs: Path) -> None:
        self.clear()
        for private in (self.state, self.logs, self.volumes):
            private.mkdir(mode=0o700, exist_ok=True)
        (self.state / "config.json").write_bytes(msgspec.json.encode(config))
        self.kubectl.parent.mkdir(exist_ok=True)
        settings = [f"KUBECONFIG={self.kubeconfig}", f"KUBECACHEDIR={self.state / 'cache'}"]
        self.kubectl.write_text(f'#!/bin/sh\nexec env {shlex.join([*settings, str(programs / "kubectl")])} "$@"\n')
        self.kubectl.chmod(0o755)

    def clear(self) -> None:
        """Remove the cluster and its credentials. Logs and volumes stay."""
        self.kubeconfig.unlink(missing_ok=True)
        shutil.rmtree(self.state, ignore_errors=True)

    def config(self) -> Config:
        try:
            return msgspec.json.decode((self.state / "config.json").read_bytes(), type=Config)
        except OSError:
            raise UserError(f"no sandbox of yours is up in {self.root}", "Run `rota sandbox up`") from None
