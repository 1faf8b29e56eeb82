"""Where a run keeps its checkpoints: a folder that it finds again, and that no other run finds by accident."""

import glob
import hashlib
import os
import sys
import uuid
from collections import Counter
from pathlib import Path

from rota_runtime import environment
from rota_runtime.errors import RotaError
from rota_runtime.gang import Gang
from rota_runtime.log import log

_runs: Counter[Path] = Counter()
"""How many runs of this process were given each folder. A sweep in one script needs one for each."""


def run_folder(given: str | os.PathLike[str] | None) -> Path | None:
    """None where nothing could ever resume: under the probe, or in a job that is not resumable and names no folder."""
    if os.environ.get("ROTA_PROBE"):
        return None
    declared = environment.text("ROTA_CHECKPOINT_DIR")
    uid, named = environment.text("ROTA_JOB_UID"), environment.text("ROTA_RUN")
    if named is not None and (Path(named).name != named or named == ".."):
        raise RotaError(f"ROTA_RUN names one folder inside the checkpoint folder, so it can't be {named!r}")
    # A TrainingJob knows where its volume is better than a script written for a laptop does.
    base = (declared or given) if uid else (given or declared)
    if "://" in str(base):
        raise RotaError(f"checkpoints go to a file system, not to {base}: mount the bucket as a volume")
    if uid is None:
        return Path(base, named or "").absolute() if base else _numbered(Path("checkpoints", named or _command()))
    if not declared and environment.number("ROTA_RESUMABLE", 1):
        _require_lasting(base)
    return _numbered(Path(base, named or f"{environment.text('ROTA_JOB')}.{uid}")) if base else None


def _numbered(folder: Path) -> Path:
    folder = folder.absolute()
    _runs[folder] += 1
    return folder if _runs[folder] == 1 else folder / f"run-{_runs[folder]}"


def require_shared(folder: Path, gang: Gang) -> None:
    """Fail now, and not at the first save, unless every process sees the same writable folder."""
    marker = folder / gang.share(f".shared-{uuid.uuid4().hex}")
    problem = None
    if gang.rank == 0:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (staged := marker.with_suffix(".partial")).mkdir()
            staged.rename(marker)  # As a save is committed. Some mounted buckets can't.
        except OSError as error:
            problem = f"can't write checkpoints to {folder}, by making and renaming folders: {error.strerror}"
    if problem := gang.share(problem):
        raise RotaError(problem)
    seen = gang.gather(marker.exists())
    if gang.rank == 0:
        marker.rmdir()
    if not all(seen):
        raise RotaError(f"rank {seen.index(False)} does not see rank 0's {folder}: checkpoints need shared storage")


def mention_earlier_runs(folder: Path) -> None:
    """A job that was deleted and applied again, or a script that was edited, may have meant to go on."""
    stem, dot, _ = folder.name.rpartition(".")
    saved = folder.parent.glob(f"{glob.escape(stem)}.*/step-*[0-9]") if dot else ()
    if latest := max(saved, key=os.path.getmtime, default=None):
        log.info("an earlier run left %s; ROTA_RUN=%s would continue it", latest, latest.parent.name)


def _command() -> str:
    """A name for this script's text and arguments."""
    script = Path(sys.argv[0])
    source = script.read_bytes() if script.is_file() else uuid.uuid4().bytes
    return f"{script.stem or 'python'}.{hashlib.sha256(source + repr(sys.argv[1:]).encode()).hexdigest()[:12]}"


def _require_lasting(base: str | os.PathLike[str] | None) -> None:
    advice = "set spec.checkpointDir to a folder on a persistent volume that all its workers mount"
    if not base:
        raise RotaError(f"this job is resumable but has nowhere to keep checkpoints: {advice}")
    folder = Path(base).resolve()
    in_container = environment.text("KUBERNETES_SERVICE_HOST") is not None
    if in_container and not any(path.is_mount() for path in (folder, *folder.parents[:-1])):
        raise RotaError(f"{folder} is on the container's own disk, which ends with the pod: {advice}")
