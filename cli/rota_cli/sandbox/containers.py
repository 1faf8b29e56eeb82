"""Turns a pod's container into a local command. rota's own Deployments and `--run-pods` both go through it.

There is no image and no mount namespace: each volume becomes a folder, and its mount path is replaced by that folder
wherever the command, the environment or a mounted ConfigMap names it.
"""

import json
import re
from base64 import b64decode
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rota_cli.sandbox.api import Api, Object

_SHARED_WITH_HOST = ("/dev/shm", "/tmp", "/var/run/secrets/kubernetes.io/serviceaccount")


class MissingSource(Exception):
    """A ConfigMap, a Secret or a key of one does not exist yet."""


class Launch(NamedTuple):
    command: list[str]
    env: dict[str, str]
    working_folder: Path | None


def replacer(replacements: dict[str, str], before: str, after: str) -> Callable[[str], str]:
    """Replaces in one pass, longest first, wherever the patterns `before` and `after` allow."""
    choices = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(f"{before}(?:{choices}){after}")
    return lambda text: pattern.sub(lambda found: replacements[found[0]], text)


@dataclass
class LocalPod:
    pod: Object
    api: Api
    scratch: Path
    """Ends with the pod."""
    claims: Path
    """Holds a folder for each PersistentVolumeClaim."""
    localize: Callable[[str, str], str]
    """Given a setting's name (empty for arguments and files) and its text, puts local addresses and ports in."""

    def launch(self, container: Object, more_places: dict[str, str] | None = None) -> Launch:
        """Write the container's volumes, and say how to run it. `more_places` are other paths to replace."""
        mounts = [mount for mount in container.get("volumeMounts", []) if mount["mountPath"] not in _SHARED_WITH_HOST]
        volumes = {volume["name"]: volume for volume in self.pod["spec"].get("volumes", [])}
        places = {
            mount["mountPath"].rstrip("/"): str(self._folder(volumes[mount["name"]]) / mount.get("subPath", ""))
            for mount in mounts
        }
        move = replacer(places | (more_places or {}), r"(?<![\w./-])", r"(?![\w.-])")
        for mount in mounts:
            self._write(volumes[mount["name"]], lambda text: move(self.localize("", text)))
        env = self._environment(container)
        words = [_expand(word, env) for word in (*container.get("command", []), *container.get("args", []))]
        working_folder = container.get("workingDir")
        return Launch(
            [move(self.localize("", word)) for word in words],
            {name: move(value) for name, value in env.items()},
            Path(move(working_folder)) if working_folder else None,
        )

    def refresh(self, pod: Object) -> None:
        """Bring the downward API's files up to date."""
        self.pod = pod
        for volume in pod["spec"].get("volumes", []):
            for source in _sources(volume):
                self._store(self._folder(volume), self._downward_files(source))

    def _folder(self, volume: Object) -> Path:
        if "hostPath" in volume:
            return Path(volume["hostPath"]["path"])
        if claim := volume.get("persistentVolumeClaim"):
            return self.claims / str(self.pod["metadata"]["namespace"]) / _inside(claim["claimName"])
        return self.scratch / str(volume["name"])

    def _write(self, volume: Object, adapt: Callable[[str], str]) -> None:
        folder = self._folder(volume)
        if "hostPath" not in volume or volume["hostPath"].get("type") == "DirectoryOrCreate":
            folder.mkdir(parents=True, exist_ok=True)
        for source in _sources(volume):
            self._store(folder, self._downward_files(source))
            for kind, field in (("ConfigMap", "configMap"), ("Secret", "secret")):
                if reference := source.get(field):
                    data = self._data(kind, reference)
                    if kind == "ConfigMap":
                        data = {key: adapt(content.decode()).encode() for key, content in data.items()}
                    items = reference.get("items") or [{"key": key, "path": key} for key in data]
                    self._store(folder, {item["path"]: data[item["key"]] for item in items if item["key"] in data})

    @staticmethod
    def _store(folder: Path, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            file = folder / name
            if not file.exists() or file.read_bytes() != content:
                file.parent.mkdir(parents=True, exist_ok=True)
                draft = file.with_name(f"..{file.name}")
                draft.write_bytes(content)
                draft.chmod(0o755)
                draft.replace(file)  # A reader sees the old file or the new one.

    def _downward_files(self, source: Object) -> dict[str, bytes]:
        items = (item for item in source.get("downwardAPI", {}).get("items", []) if "fieldRef" in item)
        return {item["path"]: self.localize("", self._field(item["fieldRef"]["fieldPath"])).encode() for item in items}

    def _environment(self, container: Object) -> dict[str, str]:
        env: dict[str, str] = {}
        for name, value in self._variables(container, env):
            env[name] = self.localize(name, value)
        return env

    def _variables(self, container: Object, earlier: dict[str, str]) -> Iterator[tuple[str, str]]:
        kinds = (("ConfigMap", "configMap"), ("Secret", "secret"))
        for source in container.get("envFrom", []):
            for kind, field in kinds:
                if reference := source.get(f"{field}Ref"):
                    for key, content in self._data(kind, reference).items():
                        yield source.get("prefix", "") + key, content.decode()
        for variable in container.get("env", []):
            name, source = variable["name"], variable.get("valueFrom")
            if not source:
                yield name, _expand(str(variable.get("value", "")), earlier)
            elif "fieldRef" in source:
                yield name, self._field(source["fieldRef"]["fieldPath"])
            for kind, field in kinds:
                if source and (reference := source.get(f"{field}KeyRef")):
                    if (found := self._data(kind, reference).get(reference["key"])) is not None:
                        yield name, found.decode()
                    elif not reference.get("optional"):
                        raise MissingSource(f"couldn't find key {reference['key']} in {kind} {reference['name']}")

    def _data(self, kind: str, reference: Object) -> dict[str, bytes]:
        name = reference.get("name") or reference["secretName"]
        found = self.api.get(kind, name, self.pod["metadata"]["namespace"])
        if found is None and not reference.get("optional"):
            raise MissingSource(f'{kind.lower()} "{name}" not found')
        data = (found or {}).get("data") or {}
        return {key: b64decode(value) if kind == "Secret" else value.encode() for key, value in data.items()}

    def _field(self, field_path: str) -> str:
        section, field, key = re.findall(r"^(\w+)\.(\w+)(?:\['(.*)'\])?$", field_path)[0]
        value = self.pod.get(section, {}).get(field, {} if field in ("labels", "annotations") else "")
        if isinstance(value, dict):
            return value.get(key, "") if key else "\n".join(f"{k}={json.dumps(v)}" for k, v in sorted(value.items()))
        return ",".join(entry["ip"] for entry in value) if isinstance(value, list) else str(value)


def _inside(name: str) -> str:
    """A claim's name as one folder name. The API server does not check it in a pod's volumes."""
    return re.sub(r"^\.|/", "_", name)


def _sources(volume: Object) -> list[Object]:
    sources: list[Object] = volume.get("projected", {}).get("sources", [volume])
    return sources


def _expand(text: str, env: dict[str, str]) -> str:
    """Kubernetes' `$(NAME)` references: `$$` is a dollar sign, and an unknown name stays as it is."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[0] == "$$" else env.get(found[1], found[0]), text)
