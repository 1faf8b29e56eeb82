"""Fetches Kubernetes, etcd and Helm from conda-forge into the user's cache, once."""

import asyncio
import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path

import platformdirs
from filelock import FileLock

from rota_cli.errors import UserError

KUBERNETES_VERSION = "1.34.3"
CONTROL_PLANE = (
    f"kubernetes-server =={KUBERNETES_VERSION}",
    f"kubernetes-client =={KUBERNETES_VERSION}",
    "etcd ==3.4.16",
    "kubernetes-helm ==4.2.0",
)
_USE_KIND = "Install the chart on a kind cluster instead: see docs/install.md"


def fetch(packages: Sequence[str] = CONTROL_PLANE) -> Path:
    """The folder that holds the packages' programs. Only the first call needs the network."""
    if sys.platform != "linux":
        raise UserError("the sandbox runs only on Linux", _USE_KIND)
    digest = hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    prefix = platformdirs.user_cache_path("rota") / f"programs-{digest}"
    try:
        with FileLock(prefix.with_suffix(".lock")):
            if not (prefix / "complete").exists():
                print(f"Fetching {', '.join(packages)} from conda-forge into {prefix}", file=sys.stderr)
                asyncio.run(_install(packages, prefix))
                (prefix / "complete").touch()
    except OSError as error:
        raise UserError(f"can't use {prefix}: {error.strerror}", "Set XDG_CACHE_HOME to a folder of yours") from None
    return prefix / "bin"


async def _install(packages: Sequence[str], prefix: Path) -> None:
    import rattler
    from rattler.exceptions import GatewayError, InstallerError, SolverError

    cache = prefix.parent / "downloads"
    try:
        records = await rattler.solve(
            ["conda-forge"], packages, rattler.Gateway(cache), virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, cache, show_progress=False)
    except SolverError as error:
        raise UserError(f"conda-forge has no build for this machine: {error}", _USE_KIND) from None
    except (GatewayError, InstallerError) as error:
        raise UserError(f"can't fetch from conda-forge: {error}", "Check the way to conda.anaconda.org") from None
