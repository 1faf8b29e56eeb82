"""The command lines of etcd and of Kubernetes' own components."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rota_cli.sandbox.credentials import Credentials
from rota_cli.sandbox.folder import Folder
from rota_cli.sandbox.processes import Component

# Virtual nodes send no heartbeats, and endpoints may not be loopback addresses.
_CONTROLLERS_OFF = ("node-lifecycle", "endpoints", "endpointslice", "endpointslice-mirroring")


@dataclass(frozen=True)
class ControlPlane:
    folder: Folder
    programs: Path
    ports: Iterator[int]

    def storage_and_api(self) -> list[Component]:
        clients, peers = (f"https://127.0.0.1:{next(self.ports)}" for _ in range(2))
        return [self._etcd(clients, peers), self._api_server(clients)]

    def controllers(self) -> list[Component]:
        return [self._controller_manager(), self._default_scheduler()]

    def _etcd(self, clients: str, peers: str) -> Component:
        keys = Credentials(self.folder)
        tls = {
            "cert_file": keys.certificate("server"),
            "key_file": keys.key("server"),
            "trusted_ca_file": keys.certificate("ca"),
            "client_cert_auth": "true",
        }
        command = self._command(
            "etcd",
            data_dir=self.folder.state / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
            heartbeat_interval=20,
            election_timeout=100,
            unsafe_no_fsync="true",  # The data does not outlive the process.
            logger="zap",
            log_level="warn",
            # Without it, a watch with no resourceVersion on a quiet resource fails with 504.
            experimental_watch_progress_notify_interval="1s",
            **tls,
            **{f"peer_{flag}": value for flag, value in tls.items()},
        )
        return Component("etcd", command)

    def _api_server(self, etcd: str) -> Component:
        keys, port = Credentials(self.folder), self.folder.config().api_port
        command = self._command(
            "kube-apiserver",
            etcd_servers=etcd,
            etcd_cafile=keys.certificate("ca"),
            etcd_certfile=keys.certificate("admin"),
            etcd_keyfile=keys.key("admin"),
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            anonymous_auth="false",
            allow_privileged="true",
            client_ca_file=keys.certificate("ca"),
            authorization_mode="RBAC",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
            disable_admission_plugins="TaintNodesByCondition",
            service_cluster_ip_range="10.96.0.0/16",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=keys.key("service-accounts"),
            service_account_signing_key_file=keys.key("service-accounts"),
            kubelet_certificate_authority=keys.certificate("ca"),
            kubelet_client_certificate=keys.certificate("admin"),
            kubelet_client_key=keys.key("admin"),
            kubelet_preferred_address_types="InternalIP",
            **self._serving(port),
        )
        return Component("kube-apiserver", command, ready_url=f"https://127.0.0.1:{port}/readyz")

    def _controller_manager(self) -> Component:
        name = "kube-controller-manager"
        command = self._command(
            name,
            kubeconfig=self._kubeconfig(name),
            secure_port=0,
            leader_elect="false",
            use_service_account_credentials="true",
            root_ca_file=Credentials(self.folder).certificate("ca"),
            controllers=",".join(["*", *(f"-{controller}-controller" for controller in _CONTROLLERS_OFF)]),
            kube_api_qps=500,
            kube_api_burst=1000,
            flex_volume_plugin_dir=self.folder.state / "flex",
        )
        return Component(name, command)

    def _default_scheduler(self) -> Component:
        name, port = "default-scheduler", next(self.ports)
        configuration = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            "clientConnection": {"kubeconfig": str(self._kubeconfig(name)), "qps": 2000, "burst": 4000},
        }
        file = self.folder.state / f"{name}.json"
        file.write_text(json.dumps(configuration))
        command = self._command("kube-scheduler", config=file, **self._serving(port))
        return Component(name, command, ready_url=f"https://127.0.0.1:{port}/readyz")

    def _serving(self, port: int) -> dict[str, object]:
        keys = Credentials(self.folder)
        return {
            "bind_address": "127.0.0.1",
            "secure_port": port,
            "tls_cert_file": keys.certificate("server"),
            "tls_private_key_file": keys.key("server"),
        }

    def _kubeconfig(self, name: str) -> Path:
        keys = Credentials(self.folder)
        return keys.write_kubeconfig(self.folder.state / f"{name}.kubeconfig", keys.user(name))

    def _command(self, program: str, **flags: object) -> list[str]:
        return [str(self.programs / program), *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())]
