"""Finds the user's cluster and credentials as kubectl would. `cluster` makes the requests."""

import logging
import os
from pathlib import Path

from kubernetes import config
from kubernetes.client import Configuration

from rota_cli.errors import UserError

_ACCOUNT_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class _Raising(logging.Handler):
    """The client only logs that a credential plugin failed, and would go on with no credentials."""

    def emit(self, record: logging.LogRecord) -> None:
        raise UserError(f"the kubeconfig's login command failed: {record.getMessage()}", "Log in again")


def load_kubeconfig(configuration: Configuration, kubeconfig: Path | None, context: str | None) -> str | None:
    """Returns the namespace of the context or, in a pod with no kubeconfig, of the service account."""
    named = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    files = named or "~/.kube/config"
    present = any(Path(file).expanduser().exists() for file in files.split(os.pathsep) if file)
    if not (present or named or context) and "KUBERNETES_SERVICE_HOST" in os.environ and _ACCOUNT_NAMESPACE.exists():
        config.load_incluster_config(configuration)
        return _ACCOUNT_NAMESPACE.read_text().strip()
    if not present:
        raise UserError(
            f"there is no kubeconfig at {files}", "Set KUBECONFIG or --kubeconfig, or start one: rota sandbox up"
        )
    logging.root.addHandler(handler := _Raising(logging.ERROR))
    try:
        merger = config.kube_config.KubeConfigMerger(files)
        loader = config.kube_config.KubeConfigLoader(
            merger.config, context, config_base_path=None, config_persister=merger.save_changes
        )
        loader.load_and_set(configuration)
    except UserError:
        raise
    except Exception as error:  # What the loader raises depends on how the file is wrong.
        cause = f"can't use {f'context {context!r} of ' if context else ''}the kubeconfig {files}: {error}"
        raise UserError(cause, "See `kubectl config get-contexts`") from None
    finally:
        logging.root.removeHandler(handler)
    namespace: str | None = loader.current_context["context"].get("namespace")
    return namespace
