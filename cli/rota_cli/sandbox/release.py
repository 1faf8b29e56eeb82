"""Installs rota from its Helm chart. The Deployments become local processes; all else goes to the API server.

So rota runs here with the permissions, settings and scheduler configuration that it has in a cluster.
"""

import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml

from rota_cli.errors import UserError
from rota_cli.sandbox.api import Api, Object, path
from rota_cli.sandbox.bundled import CHART
from rota_cli.sandbox.containers import LocalPod, replacer
from rota_cli.sandbox.credentials import LIFETIME, Credentials
from rota_cli.sandbox.folder import Folder
from rota_cli.sandbox.processes import Component, base_environment
from rota_cli.sandbox.programs import KUBERNETES_VERSION

NAMESPACE = "rota-system"
_VALUES: tuple[str, ...] = ("operator.replicas=1", "scheduler.replicas=1", "scheduler.leaderElection=false")
# All pods share this machine's disk, and people watch a sandbox more closely than a cluster.
_VALUES += ("config.requireCheckpointVolume=false", "config.progressSeconds=1", "config.statusSeconds=2")
_VALUES += ("plainPods.namespaces={*}",)  # Its one user is its admin.


def render(programs: Path, values: Sequence[str]) -> list[Object]:
    command = [str(programs / "helm"), "template", "rota", str(CHART), "--namespace", NAMESPACE, "--no-hooks"]
    command += ["--kube-version", KUBERNETES_VERSION, *(f"--set={value}" for value in (*_VALUES, *values))]
    helm = subprocess.run(command, capture_output=True, text=True, env=base_environment() | {"KUBECONFIG": "/dev/null"})
    if helm.returncode:
        cause = helm.stderr.removeprefix("Error: ").partition("Use --debug")[0]
        raise UserError(f"Helm refused the values: {cause}", f"Check --set against {CHART / 'values.yaml'}")
    return [manifest for manifest in yaml.load_all(helm.stdout, yaml.CSafeLoader) if manifest]


@dataclass
class Release:
    manifests: list[Object]
    folder: Folder
    programs: Path
    api: Api
    ports: Iterator[int]

    def install(self) -> None:
        self.api.create({"kind": "Namespace", "metadata": {"name": NAMESPACE}})
        # The Deployments are stored with no replicas, since `rota snapshot` reads the operator's settings there.
        stored = [
            each | {"spec": each["spec"] | {"replicas": 0}} if each["kind"] == "Deployment" else each
            for each in self.manifests
        ]
        kubectl = subprocess.run(
            [self.folder.kubectl, "create", "--validate=strict", "--filename=-"],
            input=yaml.dump_all(stored, Dumper=yaml.CSafeDumper),
            capture_output=True,
            text=True,
            env=base_environment(),
        )
        if kubectl.returncode:
            raise UserError(f"the API server refused the chart: {kubectl.stderr[:500]}", "Check --set")

    def is_served(self) -> bool:
        definitions = self.api.items("CustomResourceDefinition")
        conditions = ((definition.get("status") or {}).get("conditions") or [] for definition in definitions)
        return all(any(c["type"] == "Established" and c["status"] == "True" for c in each) for each in conditions)

    def components(self) -> list[Component]:
        """One for each container of each replica: `operator`, then `operator-1`. Services lead to the first."""
        deployments = [manifest for manifest in self.manifests if manifest["kind"] == "Deployment"]
        first = {deployment["metadata"]["name"]: self._take_ports(deployment) for deployment in deployments}
        served = {port: local for ports in first.values() for port, local in ports.items()}
        components = []
        for deployment in deployments:
            name, spec = deployment["metadata"]["name"], deployment["spec"]["template"]["spec"]
            kubeconfig = self._kubeconfig(spec["serviceAccountName"])
            for replica in range(deployment["spec"]["replicas"]):
                ports = served | (self._take_ports(deployment) if replica else first[name])
                metadata = {"name": f"{name}-{replica}", "namespace": NAMESPACE}
                pod = {"metadata": metadata, "spec": spec, "status": {"podIP": "127.0.0.1"}}
                scratch = self.folder.state / "pods" / metadata["name"]
                local = LocalPod(pod, self.api, scratch, self.folder.volumes, partial(_localize, ports))
                for container in spec["containers"]:
                    component = self._component(local, container, kubeconfig, ports)
                    component.name += f"-{replica}" if replica else ""
                    components.append(component)
        return components

    def _take_ports(self, deployment: Object) -> dict[int, int]:
        containers = deployment["spec"]["template"]["spec"]["containers"]
        return {port["containerPort"]: next(self.ports) for each in containers for port in each.get("ports", [])}

    def _kubeconfig(self, account: str) -> Path:
        request = {"spec": {"expirationSeconds": int(LIFETIME.total_seconds())}}
        token = self.api.request("POST", path("ServiceAccount", f"{account}/token", NAMESPACE), request)
        file = self.folder.state / f"{account}.kubeconfig"
        return Credentials(self.folder).write_kubeconfig(file, {"token": token["status"]["token"]}, NAMESPACE)

    def _component(self, pod: LocalPod, container: Object, kubeconfig: Path, ports: dict[int, int]) -> Component:
        (program, *arguments), env, _ = pod.launch(container)
        if program == "kube-scheduler":
            arguments += _outside_a_cluster(arguments, kubeconfig)
        named = {port["name"]: ports[port["containerPort"]] for port in container["ports"]}
        probe = container["readinessProbe"]["httpGet"]
        return Component(
            container["name"],
            [sys.executable if program == "python" else str(self.programs / program), *arguments],
            env | {"KUBECONFIG": str(kubeconfig)},
            f"{probe.get('scheme', 'HTTP').lower()}://127.0.0.1:{named[probe['port']]}{probe['path']}",
            named,
        )


def _outside_a_cluster(arguments: list[str], kubeconfig: Path) -> list[str]:
    """kube-scheduler ignores KUBECONFIG, so its configuration file and these flags must name the credentials."""
    file = next(Path(word.removeprefix("--config=")) for word in arguments if word.startswith("--config="))
    configuration = yaml.safe_load(file.read_text())
    configuration.setdefault("clientConnection", {})["kubeconfig"] = str(kubeconfig)
    file.write_text(yaml.safe_dump(configuration))
    return [f"--{purpose}-kubeconfig={kubeconfig}" for purpose in ("authentication", "authorization")]


def _localize(ports: dict[int, int], name: str, text: str) -> str:
    text = re.sub(rf"\b0\.0\.0\.0\b|[\w-]+\.{NAMESPACE}\.svc\b", "127.0.0.1", text)
    before = "^" if name.endswith("_PORT") else r"(?:(?<=127\.0\.0\.1:)|(?<=port=))"
    return replacer({str(port): str(local) for port, local in ports.items()}, before, r"\b")(text)
