"""All that rota remembers of a job. The operator keeps nothing else, so it can be killed at any instant."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from rota_operator.api.base import Amount, Conditions, Count, Message, Model, Seconds, Speed, Time
from rota_operator.api.configuration import Assignment, Configuration, ExecutionPlan, Stalls

MAX_HISTORY = 10
MAX_LOG_LENGTH = 4096
MAX_ALTERNATIVES = 16
MAX_OUT_OF_MEMORY = 64


class Phase(StrEnum):
    WAITING = "Waiting"
    STARTING = "Starting"
    RUNNING = "Running"
    STOPPING = "Stopping"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Ending(StrEnum):
    """Why an attempt ended."""

    COMPLETED = "Completed"
    RESIZED = "Resized"
    MOVED = "Moved"
    REPLANNED = "Replanned"
    PREEMPTED = "Preempted"
    SUSPENDED = "Suspended"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    WORKER_FAILED = "WorkerFailed"
    OUT_OF_GPU_MEMORY = "OutOfGPUMemory"
    TRAINED_ALONE = "TrainedAlone"
    EVICTED = "Evicted"
    NODE_LOST = "NodeLost"
    YIELDED = "Yielded"
    UNSCHEDULABLE = "Unschedulable"
    START_TIMEOUT = "StartTimeout"
    POD_REFUSED = "PodRefused"


class Attempt(Model):
    attempt: int
    """Its number."""
    gpu_type: str
    """The GPU type that it had."""
    gpus: Count
    """The GPUs that it had."""
    plan: ExecutionPlan | None = None
    """The execution plan that it had."""
    started_at: Time | None = None
    """When all its workers ran, if they did."""
    ended_at: Time
    """When rota ended it, or saw it end."""
    reason: str
    """Why it ended, in one word."""
    message: Message = ""
    """Why it ended."""
    counted: bool = False
    """It counts against `backoffLimit`."""
    worker: str | None = None
    """The pod that failed first."""
    node: str | None = None
    """That pod's node."""
    exit_code: int | None = None
    """That pod's exit code."""
    log: Annotated[str, Field(max_length=MAX_LOG_LENGTH)] | None = None
    """That pod's last log lines."""


class Progress(Model):
    steps: Amount
    """Optimiser steps done, over all attempts."""
    total_steps: Amount | None = None
    """`spec.steps`, else what the workers report."""
    percent: Annotated[int, Field(ge=0, le=100)] | None = None
    """Of `totalSteps`."""
    steps_per_second: Speed | None = None
    """The measured speed of this attempt."""
    seconds_left: Seconds | None = None
    """At that speed."""
    loss: float | None = None
    """The latest loss that the workers reported."""
    observed_at: Time
    """When this was read."""


class Alternative(Model):
    gpu_type: str
    """The GPU type."""
    gpus: int
    """The GPU count."""
    plan: ExecutionPlan | None = None
    """The execution plan."""
    steps_per_second: float | None = None
    """The expected speed."""
    seconds_left: float | None = None
    """The time that the remaining work would take."""
    cost: float | None = None
    """What the remaining work would cost, at the GPUType's price."""


class Turn(Model):
    shares: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(default_factory=dict)
    """The part of the time that the job is due on each GPU type."""
    deficits: dict[str, Annotated[float, Field(ge=-1e12, le=1e12)]] = Field(default_factory=dict)
    """How far it is behind on each."""
    planned_at: Time
    """When these were computed."""


class Live(Model):
    """Pods go by the number in their name, which no later pod of the attempt takes again."""

    generation: int
    """Of the spec that the attempt began with."""
    ranks: tuple[int, ...]
    """The pod of each of `assignment.workers`."""
    next_rank: int
    """The next newcomer's."""
    made: int = 0
    """Pods below this number have been seen."""
    number: int = 0
    """The latest membership."""
    listed: tuple[int, ...] = ()
    """Its pods."""
    accumulation: int = 1
    """Its micro-batches a step."""
    confirmed: int = 0
    """The latest membership that the workers reported in force."""
    members: tuple[int, ...] = ()
    """Its pods."""
    involved: tuple[int, ...] = ()
    """Those, and every pod listed since. Any of them may be training, so none is deleted."""
    changed_at: Time
    """When the assignment last changed, or a membership was confirmed."""
    resized_at: Time | None = None
    """When the assignment last changed. `gpuSeconds` and `estimatedSteps` count up to then."""

    @property
    def pending(self) -> bool:
        return self.confirmed != self.number or self.members != self.ranks

    @property
    def parting(self) -> bool:
        return not set(self.involved) <= set(self.ranks)


class TrainingJobStatus(Model):
    phase: Phase = Phase.WAITING
    """Where the job stands."""
    reason: str = ""
    """Why, in one word."""
    message: Message = ""
    """Why, in words."""
    conditions: Conditions = ()
    """Admitted (it has an assignment), Running, Succeeded, Failed and Suspended."""
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    queue: str | None = None
    """The Queue that the job is counted in."""

    attempt: Annotated[int, Field(ge=0)] = 0
    """The number of the latest attempt, from 1. Pods of any other are removed."""
    assignment: Assignment | None = None
    """Where and how that attempt runs. It is written before the pods are made, and cleared before they are stopped."""
    assigned_at: Time | None = None
    """When the attempt got its assignment."""
    launched_at: Time | None = None
    """When its pods had all been made."""
    running_since: Time | None = None
    """When they all ran."""
    finished_workers: tuple[int, ...] = ()
    """The ranks that have exited 0 undisturbed."""
    live: Live | None = None
    """The memberships of an attempt that resizes live."""
    start_time: Time | None = None
    """When the job first had pods, since it was last suspended."""
    completion_time: Time | None = None
    """When the job succeeded or failed."""
    history: Annotated[tuple[Attempt, ...], Field(max_length=MAX_HISTORY)] = ()
    """The latest attempts that ended, oldest first. The latest failure is always kept."""

    retries: Annotated[int, Field(ge=0)] = 0
    """Failed attempts that count against `backoffLimit`."""
    setbacks: Annotated[int, Field(ge=0)] = 0
    """Failures and refusals in a row. Each doubles the pause before the next attempt."""
    retry_at: Time | None = None
    """When that pause ends."""
    refusal: Message | None = None
    """What the API server said when it last refused a worker."""
    avoided_nodes: dict[str, Time] = Field(default_factory=dict)
    """Nodes where a worker could not start, and until when they are avoided."""
    added_resources: dict[str, Amount] = Field(default_factory=dict)
    """What admission (LimitRanges, webhooks, runtime classes) adds to the requests of each pod."""
    out_of_memory: Annotated[tuple[Configuration, ...], Field(max_length=MAX_OUT_OF_MEMORY)] = ()
    """Configurations that ran out of GPU memory. They are not chosen again unless the spec's workload changes."""
    gpu_memory_mib: Amount | None = Field(default=None, alias="gpuMemoryMiB")
    """What one process needs of a GPU: declared, measured or probed. On a shared GPU it is also the limit."""
    probe_error: Message | None = None
    """Why the memory probe failed. The job then gets whole GPUs."""
    outgrew_share: bool = False
    """It ran out of memory on a shared GPU, and gets a whole one until its template changes."""
    unbalanced: bool = False
    """Its workers last reported that they do not balance their batch, so mixed GPUs go at the slowest one's pace."""
    trial_failed: bool = False
    """A profiling trial gave no speed in time, so it gets no more of them."""
    workload_digest: str | None = None
    """Identifies the template and model that `outOfMemory` is about."""

    waiting_since: Time | None = None
    """Since when the job has had no assignment."""
    hold: Assignment | None = None
    """Room that is kept for the job because it has waited too long."""
    held_since: Time | None = None
    """Since when."""
    gpu_seconds: Amount = 0.0
    """GPU time of the attempts that have ended."""
    estimated_steps: Amount = 0.0
    """Their work at the expected speed, which stands in for `progress` if the job reports none."""
    turn: Turn | None = None
    """The job's standing under a time-sharing policy."""
    progress: Progress | None = None
    """What rank 0 last reported."""
    stalls: Stalls | None = None
    """What changes have cost this job."""
    alternatives: Annotated[tuple[Alternative, ...], Field(max_length=MAX_ALTERNATIVES)] = ()
    """The configurations that the planner weighed when the job last changed."""

    @property
    def finished(self) -> bool:
        return self.completion_time is not None

    @property
    def resized_at(self) -> datetime | None:
        return self.live.resized_at if self.live else None

    def ended_since(self, earlier: "TrainingJobStatus") -> list[Attempt]:
        known = earlier.history[-1].attempt if earlier.history else 0
        return [attempt for attempt in self.history if attempt.attempt > known]
