"""Checkpoints that appear whole or not at all, and reload under any plan and size.

Format 1, which every later release must read:

    step-000000120/
        rota.json     the format's number, the step, the seed, and what must match to resume
        objects.pt    the optimisers' settings, the other parts' state_dict() and, optionally, layers frozen or thawed
        .metadata, *.distcp    the tensors (see state.py), as torch.distributed.checkpoint writes them

A save goes to `step-N.partial`, and one rename commits it.
"""

import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from rota_runtime.errors import RotaError
from rota_runtime.gang import Gang
from rota_runtime.state import State

FORMAT = 1
KEPT = 2

Manifest = Mapping[str, Any]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{9,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def discard_partial(self) -> None:
        for path in self.folder.glob("step-*.partial"):
            shutil.rmtree(path, ignore_errors=True)

    def manifest(self, step: int) -> Manifest:
        with self._reading(step):
            manifest: Manifest = json.loads((self.path(step) / "rota.json").read_bytes())
            newer = manifest["format"] > FORMAT
        if newer:
            raise RotaError(f"{self.path(step)} has format {manifest['format']}: it needs a newer rota-runtime")
        return manifest

    def load(self, step: int, state: State) -> None:
        with self._reading(step), _quietly_alone():
            reader = dcp.FileSystemReader(self.path(step))
            saved = reader.read_metadata().state_dict_metadata
            layout = {
                key: (item.size, item.properties.dtype)
                for key, item in saved.items()
                if isinstance(item, dcp.TensorStorageMetadata)
            }
            tensors = state.allocate(layout)
            dcp.load(tensors, storage_reader=reader, no_dist=True)
            objects = torch.load(self.path(step) / "objects.pt", map_location="cpu", weights_only=False)
        state.restore(tensors, objects)

    def save(self, manifest: Manifest, state: State, gang: Gang) -> None:
        """Every process writes a share. None returns before the commit: torchrun kills the rest when one exits."""
        partial = self.path(manifest["step"]).with_suffix(".partial")
        with _quietly_alone():
            written = dcp.save(
                state.tensors(), checkpoint_id=partial, process_group=gang.control, no_dist=gang.size == 1
            )
        objects = state.objects(gang)
        if gang.rank == 0:
            if not all(
                (partial / name).exists() for name in {at.relative_path for at in written.storage_data.values()}
            ):
                raise RotaError(f"some workers wrote to another {self.folder}: checkpoints need shared storage")
            self._commit(partial, manifest, objects)
        gang.share(None)

    def rescue(self, manifest: Manifest, state: State) -> bool:
        """Save without the others, who may be dead. Of the processes that try for one step, the first does it."""
        partial = self.path(manifest["step"]).with_suffix(".rescue.partial")
        try:
            partial.mkdir()
        except FileExistsError:
            return False
        if self.path(manifest["step"]).exists():
            partial.rmdir()
            return False
        with _quietly_alone():
            dcp.save(state.tensors(), checkpoint_id=partial, no_dist=True)
        self._commit(partial, manifest, state.objects())
        return True

    def _commit(self, partial: Path, manifest: Manifest, objects: Mapping[str, Any]) -> None:
        torch.save(objects, partial / "objects.pt")
        (partial / "rota.json").write_text(json.dumps({"format": FORMAT, **manifest}, indent=2) + "\n")
        for path in (partial / "objects.pt", partial / "rota.json", partial):
            _sync(path)
        partial.rename(self.path(manifest["step"]))
        _sync(self.folder)
        for old in map(self.path, self.steps()[:-KEPT]):
            shutil.rmtree(old.rename(old.with_suffix(".old.partial")))

    @contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except (Exception, dcp.CheckpointException) as error:
            raise RotaError(
                f"can't read the checkpoint {self.path(step)}. If it is damaged, move it away to use the one before"
            ) from error


@contextmanager
def _quietly_alone() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
