"""Turns the record of a run into the figures that the probe prints."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from rota_runtime.probe.allocator import EMPTY_CACHE, MIB, CachingAllocator, Event

CONTEXT_MIB = 800  # the CUDA context, loaded kernels and library handles: 750 to 796 on an H100
COMMUNICATOR_MIB = 512  # NCCL's buffers, outside the allocator: an allowance, not a measurement
MARGIN = 0.05  # for kernels' temporaries that are not modelled
SETTLING_STEPS = 4
DRAWS, WORKSPACE_SCALES = 8, (0, 0.5, 1, 2)


@dataclass(frozen=True)
class Recording:
    events: list[Event]
    last_step: int  # where in `events` the last whole step begins
    flops_per_step: int
    communicates: bool
    read_unknown: bool  # the script looked at a value that the probe did not compute


def estimate(recording: Recording) -> dict[str, int]:
    """reserve = the most that any replay took + a margin + what CUDA itself takes.

    The margin grows with the disagreement between replays. It also holds a step's largest request once more: a few
    bytes more somewhere can leave no block for that request, and it then takes a segment of its own.
    """
    events = [*recording.events, *_later_steps(recording)]
    replays = [_replay(events, rising_addresses=rising) for rising in (False, True)]
    peak_bytes = max(replay.peak_allocated for replay in replays)
    if any(event.estimated for event in events):
        replays += [_replay(_other_workspaces(events, draw), rising_addresses=draw % 2 == 0) for draw in range(DRAWS)]
    least, *_, most = sorted(replay.peak_reserved for replay in replays)
    largest_request = max(event.nbytes for event in recording.events[recording.last_step :])
    margin = MARGIN * most + (most - least) + largest_request
    outside_mib = CONTEXT_MIB + COMMUNICATOR_MIB * recording.communicates
    return {
        "peakMiB": math.ceil(peak_bytes / MIB),
        "reserveMiB": math.ceil((most + margin) / MIB + outside_mib),
        "flopsPerStep": recording.flops_per_step,
    }


def _replay(events: Iterable[Event], *, rising_addresses: bool) -> CachingAllocator:
    allocator = CachingAllocator(rising_addresses=rising_addresses)
    allocator.replay(events)
    return allocator


def _other_workspaces(events: list[Event], draw: int) -> Iterator[Event]:
    """cuDNN picks an algorithm for each shape of layer, and the sizes of their workspaces decide the fragmentation."""
    choices = random.Random(draw)
    sizes: dict[int, int] = {}
    for event in events:
        if event.estimated and event.nbytes not in sizes:
            sizes[event.nbytes] = max(1, int(event.nbytes * choices.choice(WORKSPACE_SCALES)))
        yield Event(event.key, sizes[event.nbytes]) if event.estimated else event


def _later_steps(recording: Recording) -> Iterator[Event]:
    """The last step again and again, because fragmentation takes a few steps to settle."""
    step = recording.events[recording.last_step :]
    successors, kept = _carried_over(recording)
    fresh_keys = count(max(event.key for event in recording.events) + 1)
    keys = {key: key for key in successors.values()}
    for _ in range(SETTLING_STEPS):
        keys = {old: keys[new] for old, new in successors.items()}
        for event in step:
            if event == EMPTY_CACHE:
                yield event
            elif event.nbytes and event.key not in kept:
                keys[event.key] = next(fresh_keys)
                yield event._replace(key=keys[event.key])
            elif event.key in keys:
                yield Event(keys[event.key])


def _carried_over(recording: Recording) -> tuple[dict[int, int], set[int]]:
    """Pair by size what the last step inherited and freed (gradients, a batch) with what it left in their place.

    Also returns what it left with no such pair, which later steps are taken to reuse.
    """
    sizes = {event.key: event.nbytes for event in recording.events if event.nbytes}
    step = [event for event in recording.events[recording.last_step :] if event != EMPTY_CACHE]
    taken = {event.key for event in step if event.nbytes}
    freed = {event.key for event in step if not event.nbytes}
    left: dict[int, deque[int]] = defaultdict(deque)
    for key in sorted(taken - freed):
        left[sizes[key]].append(key)
    successors = {key: left[sizes[key]].popleft() for key in sorted(freed - taken) if left[sizes[key]]}
    return successors, {key for keys in left.values() for key in keys}
