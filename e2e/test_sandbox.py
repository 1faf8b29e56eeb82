"""`rota sandbox` as people run it: what it starts, who can reach that, and that nothing is left."""

import contextlib
import shutil
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import urllib3

from e2e.cluster import wait_for
from rota_cli.errors import UserError
from rota_cli.sandbox.lifecycle import Sandbox

WITHOUT_ROTA = ("operator.replicas=0", "scheduler.replicas=0")


def rota(*arguments, cwd=None):
    command = [Path(sys.executable).with_name("rota"), "sandbox", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def processes_of(sandbox):
    roots = [component.process() for component in sandbox.processes.all().values()]
    return [process for root in roots if root for process in (root, *root.children(recursive=True))]


def have_ended(processes):
    return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


def test_up_change_and_down_beside_another_sandbox(tmp_path, sandbox):
    directory = tmp_path / "my sandbox"
    kubectl = [directory / "bin" / "kubectl", "get", "nodes", "-o", "name"]
    try:
        assert rota("up", "--dir", directory.name, "--nodes", "A100=2x8, v100=1x4", cwd=tmp_path).returncode == 0
        assert "already up" in rota("up", "--dir", directory).stderr
        assert rota("add-nodes", "A100=1x4", "--dir", directory).stdout == "a100-2\n"
        assert "no node 'typo'" in rota("remove-nodes", "a100-1", "typo", "--dir", directory).stderr
        assert rota("remove-nodes", "a100-0", "--dir", directory).returncode == 0
        assert subprocess.check_output(kubectl, text=True).split() == ["node/a100-1", "node/a100-2", "node/v100-0"]
        assert (directory / "kubeconfig").stat().st_mode & 0o077 == 0

        Sandbox(directory).stop("default-scheduler")
        assert "default-scheduler has ended" in rota("status", "--dir", directory).stderr
        assert rota("restart", "default-scheduler", "--dir", directory).returncode == 0
        assert rota("status", "--dir", directory).returncode == 0
        started = processes_of(Sandbox(directory))
    finally:
        down = rota("down", "--dir", directory)
    assert down.returncode == 0 and len(started) >= 8 and have_ended(started)
    assert not (directory / "kubeconfig").exists()
    assert rota("down", "--dir", directory).returncode == 0
    assert all(component.process() for component in sandbox.processes.all().values())


def test_a_failed_up_says_why_and_leaves_nothing_running(tmp_path, monkeypatch):
    failing, started = Sandbox(tmp_path), []
    start = failing.processes.start

    def start_a_broken_agent(component):
        if component.name == "node-agent":
            component.command = [sys.executable, "-c", "raise SystemExit('no luck')"]
        start(component)
        started.extend(filter(None, [component.process()]))

    monkeypatch.setattr(failing.processes, "start", start_a_broken_agent)
    with pytest.raises(UserError, match="node-agent ended: no luck"):
        failing.up("A100=1x1", WITHOUT_ROTA)
    assert len(started) >= 2 and have_ended(started)  # etcd and the API server, at least


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--nodes", "A100"], "TYPE=NODESxGPUS"), (["--set", "config.policy=luck"], "policy"), ([], "is not a sandbox's")],
)
def test_bad_input_gets_one_line_and_costs_no_file(tmp_path, arguments, cause):
    (tmp_path / "kubeconfig").write_text("mine")
    up = rota("up", "--dir", tmp_path, *arguments)
    assert up.returncode == 1 and up.stderr.count("\n") == 1 and cause in up.stderr
    Sandbox(tmp_path).down()
    assert (tmp_path / "kubeconfig").read_text() == "mine"


def test_down_spares_a_stranger_that_has_a_recorded_pid(tmp_path, sandbox):
    stale = Sandbox(tmp_path)
    stale.folder.claim()
    records = shutil.copytree(sandbox.folder.state / "processes", stale.folder.state / "processes")
    with subprocess.Popen(["sleep", "300"]) as stranger:
        for record in records.iterdir():
            record.write_text(record.read_text().replace(str(sandbox.component(record.stem).pid), str(stranger.pid)))
        assert {component.pid for component in stale.processes.all().values()} == {stranger.pid}
        stale.down()
        assert stranger.poll() is None
        stranger.kill()


def test_a_tied_process_ends_with_its_owner(tmp_path):
    code = (
        "import sys, pathlib; from rota_cli.sandbox import folder, processes as p;"
        "f = folder.Folder(pathlib.Path(sys.argv[1])); f.state.mkdir(); f.logs.mkdir();"
        "p.Processes(f, tied=True).start(p.Component('sleep', ['sleep', '300'])); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=-1, stdout=-1) as owner:
        owner.stdout.readline()
        (child,) = processes_of(Sandbox(tmp_path))
        owner.kill()
    wait_for(lambda: have_ended([child]))


def listening(process):
    return [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


def test_everything_listens_on_loopback_only(sandbox):
    addresses = [address.ip for process in processes_of(sandbox) for address in listening(process)]
    assert len(addresses) >= 10 and all(address.startswith("127.") for address in addresses)


def test_nothing_gives_control_without_a_key(sandbox):
    anonymous = ssl.create_default_context(cafile=sandbox.folder.state / "ca.crt")
    config = sandbox.folder.config()
    with urllib3.HTTPSConnectionPool("127.0.0.1", config.api_port, ssl_context=anonymous) as api:
        assert api.request("GET", "/version").status == 401
    etcd = [address.port for address in listening(sandbox.component("etcd").process())]
    assert len(etcd) == 2
    for port in (*etcd, config.kubelet_port):
        answer = b""
        with (
            socket.create_connection(("127.0.0.1", port)) as raw,
            contextlib.suppress(ssl.SSLError, ConnectionError),
            anonymous.wrap_socket(raw, server_hostname="localhost") as connection,
        ):
            connection.sendall(b"GET /version HTTP/1.0\r\n\r\n")
            answer = connection.recv(100)
        assert answer == b""


def test_rota_has_only_the_charts_permissions(sandbox):
    kubeconfig = sandbox.component("operator").env["KUBECONFIG"]

    def may(*action):
        command = [sandbox.folder.kubectl, "--kubeconfig", kubeconfig, "auth", "can-i", *action]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert may("create", "pods", "-n", "default")
    assert not may("delete", "nodes")
