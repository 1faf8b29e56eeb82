"""Gives each claim of the sandbox's StorageClass a volume, so that pods with checkpoint volumes can be scheduled."""

import asyncio

from rota_cli.sandbox.agent.client import Client
from rota_cli.sandbox.api import Object, path
from rota_cli.sandbox.folder import Folder


def see_claim(client: Client, folder: Folder, tasks: asyncio.TaskGroup, claim: Object, exists: bool) -> None:
    metadata = claim["metadata"]
    name = f"pvc-{metadata['uid']}"
    if not exists:
        tasks.create_task(client.write("DELETE", path("PersistentVolume", name), {}))
    elif claim["spec"].get("storageClassName") == "sandbox" and not claim["spec"].get("volumeName"):
        spec = {
            "storageClassName": "sandbox",
            "accessModes": claim["spec"]["accessModes"],
            "capacity": claim["spec"]["resources"]["requests"],
            "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
            "hostPath": {"path": str(folder.volumes / metadata["namespace"] / metadata["name"])},
        }
        tasks.create_task(client.write("POST", path("PersistentVolume"), {"metadata": {"name": name}, "spec": spec}))
