"""The whole view. Events only update it and wake the cycle, which does all the deciding."""

import asyncio
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from rota_operator.api.base import Json, Resource
from rota_operator.api.resources import GPUType, Queue, ThroughputProfile, TrainingJob
from rota_operator.kube import paths
from rota_operator.settings import Settings
from rota_operator.view.churn import Churn
from rota_operator.view.devices import (
    GpuClaim,
    Slice,
    foreign_gpus,
    in_foreign_use,
    read_gpu_claim,
    read_slice,
    with_devices,
)
from rota_operator.view.jobs import Job, read_job
from rota_operator.view.nodes import Node, read_node
from rota_operator.view.pods import Pod, WorkerPod, read_pod
from rota_operator.view.quotas import Quota, read_quota
from rota_operator.view.requests import Amounts, add
from rota_operator.view.store import Store
from rota_operator.view.volumes import Claim, Volume, read_claim, read_volume

T = TypeVar("T")
R = TypeVar("R", bound=Resource)


class View:
    def __init__(self, settings: Settings) -> None:
        self.woken = asyncio.Event()
        self.replan = True
        """Something that the planner is told has changed."""
        self.drifted = False
        """The same, but in no hurry: measurements, and other people's pods without GPUs, come all the time."""
        self.recheck = True
        """Something has changed that any job's standing may depend on."""

        self.jobs: dict[str, Job] = {}
        self.worker_pods: dict[str, dict[str, WorkerPod]] = {}
        """By job key and UID, whether or not the job still exists."""
        self.foreign_pods: dict[str | None, dict[str, Pod]] = {}
        """By node and UID."""
        self.nodes: dict[str, Node] = {}
        self.claims: dict[str, Claim] = {}
        self.volumes: dict[str, Volume] = {}
        self.quotas: dict[str, Quota] = {}
        self.gpu_types: dict[str, GPUType] = {}
        self.queues: dict[str, Queue] = {}
        self.profiles: dict[str, ThroughputProfile] = {}
        self.churn = Churn()
        self._bare_nodes: dict[str, Node] = {}
        self._slices_of: dict[str, list[Slice]] = {}
        self._claimed: dict[str, dict[tuple[str, str], str]] | None = None
        self._foreign_use: dict[str | None, tuple[int, Amounts]] = {}

        gpu = settings.gpu_resource
        self.stores: dict[str, Store[Any]] = {}
        """By the path that lists their objects."""
        self.job_store = self._store(
            paths.custom(TrainingJob), lambda raw, old: read_job(raw, old, settings), self._job_changed
        )
        self.pod_store = self._store(paths.core("pods"), lambda raw, _: read_pod(raw, gpu), self._pod_changed)
        self._store(paths.core("nodes"), lambda raw, _: read_node(raw, gpu), self._node_changed)
        self._slices = self._store(paths.dra("resourceslices"), lambda raw, _: read_slice(raw), self._slice_changed)
        self.claim_store = self._store(
            paths.dra("resourceclaims"), lambda raw, _: read_gpu_claim(raw), self._claim_changed
        )
        self._index(paths.core("persistentvolumeclaims"), read_claim, self.claims, lambda claim: claim.key)
        self._index(paths.core("persistentvolumes"), read_volume, self.volumes, lambda volume: volume.name)
        self._index(paths.core("resourcequotas"), read_quota, self.quotas, lambda q: f"{q.namespace}/{q.name}")
        self._resources(GPUType, self.gpu_types)
        self._resources(Queue, self.queues)
        self._resources(ThroughputProfile, self.profiles)

    @property
    def fresh(self) -> bool:
        """Every list is complete and every watch is up."""
        return all(store.fresh for store in self.stores.values())

    def wake(self, replan: bool = False) -> None:
        self.replan |= replan
        self.woken.set()

    def foreign_use(self, node: str) -> tuple[int, Amounts]:
        """The GPUs and other resources that other people's pods take of a node."""
        if node not in self._foreign_use:
            pods = self.foreign_pods.get(node, {}).values()
            total: Amounts = {}
            for pod in pods:
                add(total, pod.requests)
            self._foreign_use[node] = (sum(pod.gpus for pod in pods), total)
        gpus, others = self._foreign_use[node]
        return gpus + len(self.foreign_claims(node)), others

    def foreign_claims(self, node: str) -> Collection[str]:
        """For each of a node's GPUs that other people hold through a claim, the name of that claim."""
        if self._claimed is None:
            claims, slices = self.claim_store.items.values(), self._slices.items.values()
            self._claimed = foreign_gpus(claims, slices, self.pod_store.items)
        return self._claimed.get(node, {}).values()

    def placed_pods(self) -> Iterator[Pod]:
        for node, pods in self.foreign_pods.items():
            yield from pods.values() if node else ()
        for workers in self.worker_pods.values():
            yield from (pod for pod in workers.values() if not pod.ended)

    def _changed(self, urgent: bool) -> None:
        if urgent or not self.drifted:
            self.drifted = True
            self.wake(replan=urgent)

    def _store(
        self, path: str, read: Callable[[Json, T | None], T | None], on_change: Callable[[T | None, T | None], None]
    ) -> Store[T]:
        store = self.stores[path] = Store(read, on_change, lambda: self.wake(replan=True))
        return store

    def _index(
        self,
        path: str,
        read: Callable[[Json], T | None],
        index: dict[str, T],
        key: Callable[[T], str],
        essence: Callable[[T], object] = lambda item: item,
    ) -> None:
        def changed(old: T | None, new: T | None) -> None:
            if new is not None:
                index[key(new)] = new
            elif old is not None and index.get(key(old)) is old:
                del index[key(old)]
            if old is None or new is None or essence(old) != essence(new):
                only_speeds = isinstance(new or old, ThroughputProfile) and _memory(old) == _memory(new)
                self.recheck |= not (only_speeds or isinstance(new or old, Quota))
                self._changed(urgent=not only_speeds)

        self._store(path, lambda raw, _: read(raw), changed)

    def _resources(self, kind: type[R], index: dict[str, R]) -> None:
        def key(item: R) -> str:
            return "/".join(filter(None, (item.metadata.namespace, item.metadata.name)))

        self._index(paths.custom(kind), kind.model_validate, index, key, lambda item: item.metadata.generation)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new is not None:
            self._bare_nodes[new.name] = new
            self._join_devices(new.name)
        elif old is not None and self._bare_nodes.get(old.name) is old:
            del self._bare_nodes[old.name]
            self._join_devices(old.name)

    def _slice_changed(self, old: Slice | None, new: Slice | None) -> None:
        self._claimed = None
        for node in {each.node for each in (old, new) if each}:
            slices = [each for each in self._slices_of.pop(node, ()) if each is not old] + ([new] if new else [])
            self._slices_of |= {node: slices} if slices else {}
            self._join_devices(node)

    def _claim_changed(self, old: GpuClaim | None, new: GpuClaim | None) -> None:
        pods = self.pod_store.items
        before, after = (claim.devices if claim and in_foreign_use(claim, pods) else () for claim in (old, new))
        if before != after:
            self._claimed = None
            self._changed(urgent=True)

    def _join_devices(self, name: str) -> None:
        before = self.nodes.pop(name, None)
        if name in self._bare_nodes:
            self.nodes[name] = with_devices(self._bare_nodes[name], self._slices_of.get(name, ()))
        if self.nodes.get(name) != before:
            self.recheck = True
            self._changed(urgent=True)

    def _job_changed(self, old: Job | None, new: Job | None) -> None:
        if new is None:
            if old is not None and self.jobs.get(old.key) is old:
                del self.jobs[old.key]
                if not old.pods:
                    del self.worker_pods[old.key]
            self.wake(replan=True)
        elif new.changed:
            self.jobs[new.key] = new
            new.pods = self.worker_pods.setdefault(new.key, {})
            self.wake(replan=True)
        elif not new.settled:
            self.wake()

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old == new:
            return
        self._claimed = None
        for pod, present in ((old, False), (new, True)):
            if isinstance(pod, WorkerPod):
                self._file_worker(pod, present)
            elif pod is not None and (pod.node or pod.gpus):
                _file(self.foreign_pods, pod.node, pod, present)
                self._foreign_use.pop(pod.node, None)
                self._changed(urgent=pod.gpus > 0)

    def _file_worker(self, pod: WorkerPod, present: bool) -> None:
        job = self.jobs.get(pod.job_key)
        _file(self.worker_pods, pod.job_key, pod, present, keep_empty=job is not None)
        if job is not None:
            job.changed = True
        self.wake(replan=job is None or job.blocker is not None or job.uid != pod.job_uid)


def _memory(item: object) -> object:
    """What a profile knows of GPU memory, which waiting jobs may depend on."""
    spec = item.spec if isinstance(item, ThroughputProfile) else None
    return (spec.probe, spec.gpu_memory_mib) if spec else (None, None)


def _file(index: dict[Any, dict[str, Any]], key: str | None, pod: Pod, present: bool, keep_empty: bool = False) -> None:
    pods = index.setdefault(key, {})
    if present:
        pods[pod.uid] = pod
    else:
        pods.pop(pod.uid, None)
    if not pods and not keep_empty:
        del index[key]
