"""Runs a script in a process of its own, so that however it ends there is an answer and nothing is left running."""

import os
import pickle
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import torch

from rota_runtime.probe import confinement
from rota_runtime.probe.allocator import GRANULE
from rota_runtime.probe.estimate import Recording, estimate
from rota_runtime.probe.execution import execute
from rota_runtime.probe.refusal import CannotProbe

TOLERANCE = 0.01  # between the results under low and high placeholders


def probe(script: Path, arguments: list[str], timeout_seconds: float) -> dict[str, int]:
    """If the script read placeholders, it is run again with other ones, and must get to the same result."""
    recording = record(script, arguments, timeout_seconds)
    result = estimate(recording)
    if not recording.read_unknown:
        return result
    try:
        second = record(script, arguments, timeout_seconds, high_placeholders=True)
    except CannotProbe as error:
        unchecked = f"{result['reserveMiB']} MiB is unchecked and may be too low"
        raise CannotProbe(f"{unchecked}: with other placeholders, such as a loss of 20, {error}") from None
    other = estimate(second)
    same_work = _tensor_sizes(second) == _tensor_sizes(recording) and second.flops_per_step == recording.flops_per_step
    if not same_work or abs(result["peakMiB"] - other["peakMiB"]) > TOLERANCE * result["peakMiB"]:
        raise CannotProbe("the script's tensor sizes or branches depend on values that only real training computes")
    return {name: max(result[name], other[name]) for name in result}


def _tensor_sizes(recording: Recording) -> set[int]:
    """Scalars aside: a branch that only logs or rescales makes those."""
    return {event.nbytes for event in recording.events if event.nbytes > GRANULE}


def record(script: Path, arguments: list[str], timeout_seconds: float, *, high_placeholders: bool = False) -> Recording:
    if not script.is_file():
        raise CannotProbe(f"{script} is not a file")
    with tempfile.TemporaryDirectory(prefix="probe", ignore_cleanup_errors=True) as folder:
        answer = Path(folder).resolve() / "answer"
        sys.stdout.flush()
        child = os.fork()
        if child == 0:
            _run_child(script, arguments, answer, high_placeholders)
        status = _wait(child, timeout_seconds)
        if not answer.exists():
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
            raise CannotProbe(f"the script {how} before its second optimiser step")
        outcome: Recording | CannotProbe = pickle.loads(answer.read_bytes())
    if isinstance(outcome, CannotProbe):
        raise outcome
    return outcome


def _run_child(script: Path, arguments: list[str], answer: Path, high_placeholders: bool) -> NoReturn:
    def finish(outcome: Recording | CannotProbe) -> NoReturn:
        answer.write_bytes(pickle.dumps(outcome))
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os.killpg(0, signal.SIGKILL)  # with the DataLoader's workers, and before any handler can save
        os._exit(0)

    try:
        os.setsid()
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork, and work sent to them would hang
        confinement.die_with_parent()
        confinement.write_only_under(answer.parent, Path("/dev"))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if high_placeholders:  # the user has seen the script's output once
            sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
            for descriptor in (1, 2):
                os.dup2(sys.stdout.fileno(), descriptor)
        execute(script, arguments, answer.parent, high_placeholders, finish)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _wait(child: int, timeout_seconds: float) -> int:
    def give_up(*_: object) -> NoReturn:
        raise CannotProbe(f"the script did not reach its second optimiser step in {timeout_seconds:g} seconds")

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        with suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
