"""ThroughputProfiles: what has been measured goes in, and comes out again in the planner's jobs."""

from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import islice

from msgspec.structs import replace

from rota_operator.api.base import Json
from rota_operator.api.configuration import Stalls, Throughput
from rota_operator.api.resources import MAX_MEASUREMENTS, ThroughputProfile, ThroughputProfileSpec
from rota_operator.jobs.manifests import owner_reference
from rota_operator.jobs.records import to_planner
from rota_operator.kube import paths
from rota_operator.kube.client import Api, ApiError
from rota_operator.view.cluster import View
from rota_operator.view.jobs import Job
from rota_operator.writes.objects import manifest
from rota_scheduler import snapshot

NOTICEABLE = 0.02
"""A speed that moves by less is left as it is: the planner caches its fits on these rows."""
WRITES_A_TICK = 4


@dataclass
class _Unsaved:
    job: Job
    """The first that had news."""
    measured: list[Throughput] = field(default_factory=list)
    stalls: dict[str, float] = field(default_factory=dict)


class Profiles:
    def __init__(self, view: View) -> None:
        self._view = view
        self._unsaved: dict[str, _Unsaved] = {}
        self._for_planner: dict[str, tuple[ThroughputProfileSpec, Json]] = {}

    def inform(self, job: Job, planned: snapshot.Job) -> snapshot.Job:
        key, own = job.profile_key, job.status.stalls
        stored = self._view.profiles.get(key)
        facts = self._facts(key, stored.spec) if stored else {}
        if job.spec and job.spec.profile:
            facts = facts | {"profile": key}
        if own:
            shared = stored.spec.stalls.to_json() if stored and stored.spec.stalls else {}
            facts = facts | {"stalls": snapshot.Stalls(**shared | own.to_json())}
        if planned.gpu_memory_mib is None and stored and stored.spec.gpu_memory_mib:
            facts = facts | {"gpu_memory_mib": stored.spec.gpu_memory_mib}
        return replace(planned, **facts) if facts else planned

    def record_speed(self, job: Job, row: Throughput) -> None:
        stored = self._view.profiles.get(job.profile_key)
        known = (
            next((each for each in stored.spec.measured if _setting(each) == _setting(row)), None) if stored else None
        )
        if known is None or abs(row.steps_per_second - known.steps_per_second) > NOTICEABLE * known.steps_per_second:
            self._pending(job).measured.append(row)

    def record_stall(self, job: Job, kind: str, seconds: float) -> None:
        self._pending(job).stalls[kind] = seconds

    async def save(self, api: Api) -> None:
        """What can't be saved is dropped, since the job will be measured again."""
        if len(self._for_planner) > len(self._view.profiles):
            self._for_planner = {key: facts for key, facts in self._for_planner.items() if key in self._view.profiles}
        for key in list(islice(self._unsaved, WRITES_A_TICK)):
            news = self._unsaved.pop(key)
            try:
                self._view.stores[paths.custom(ThroughputProfile)].put(await self._write(api, key, news))
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT:
                    raise
                self._unsaved.setdefault(key, news)
            else:
                news.job.explained = ()

    async def _write(self, api: Api, key: str, news: _Unsaved) -> Json:
        (namespace, name), stored = key.split("/"), self._view.profiles.get(key)
        old = stored.spec if stored else ThroughputProfileSpec()
        rows: dict[tuple[object, ...], Throughput] = {}
        for row in (*old.measured, *news.measured):
            rows.pop(_setting(row), None)
            rows[_setting(row)] = row
        spec: Json = {"measured": [row.to_json() for row in rows.values()][-MAX_MEASUREMENTS:]}
        if news.stalls:
            spec["stalls"] = blended(old.stalls, news.stalls).to_json()
        if stored:
            change = {"metadata": {"resourceVersion": stored.metadata.resource_version}, "spec": spec}
            return await api.call("PATCH", paths.custom(ThroughputProfile, namespace, name), change)
        # A profile that jobs name outlives them. A job's own goes with it.
        metadata = {"name": name, "ownerReferences": [owner_reference(news.job)] if name == news.job.child_name else []}
        body = manifest(ThroughputProfile, metadata, spec=spec)
        return await api.call("POST", paths.custom(ThroughputProfile, namespace), body)

    def _pending(self, job: Job) -> _Unsaved:
        return self._unsaved.setdefault(job.profile_key, _Unsaved(job))

    def _facts(self, key: str, spec: ThroughputProfileSpec) -> Json:
        if key not in self._for_planner or self._for_planner[key][0] is not spec:
            measured = tuple(to_planner(row, snapshot.Throughput) for row in spec.measured)
            facts: Json = {"measured": measured, "stalls": spec.stalls and to_planner(spec.stalls, snapshot.Stalls)}
            self._for_planner[key] = (spec, facts | ({"reports_progress": True} if measured else {}))
        return self._for_planner[key][1]


def blended(old: Stalls | None, news: dict[str, float]) -> Stalls:
    """Halfway to each new figure, so that one slow image pull is soon forgotten."""
    known = old.to_json() if old else {}
    return Stalls(**known | {kind: round((known.get(kind, new) + new) / 2, 2) for kind, new in news.items()})


def _setting(row: Throughput) -> tuple[object, ...]:
    return row.gpu_type, row.gpus, row.nodes, row.plan, row.cpus_per_gpu
