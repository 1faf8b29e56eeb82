"""Loads weights without reading them, and makes sure that the probe's valueless weights are never saved anywhere.

Many scripts save at step 0. A save to a local file is left out and the run goes on. A save to anything else, which
could be on its way to a bucket, ends the run.
"""

import importlib.util
import io
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rota_runtime.probe import storage
from rota_runtime.probe.files import Overlay
from rota_runtime.probe.placement import GPU
from rota_runtime.probe.refusal import refuse


class _HoldsWeights(Exception):
    """What is being saved has tensors without values."""


def install(overlay: Overlay) -> None:
    location_tag = torch.serialization.location_tag

    def tag_if_known(memory: Any) -> Any:  # torch.save asks this of each storage, before it writes any
        if storage.holds_unknown(memory):
            raise _HoldsWeights
        return location_tag(memory)

    vars(torch.serialization).update(location_tag=tag_if_known)
    for module in (torch, torch.serialization):
        vars(module).update(save=_saver(module.save, overlay), load=_loader(module.load, overlay))
    vars(torch.jit).update(save=_refuse_export)
    if importlib.util.find_spec("safetensors"):
        _install_safetensors(overlay)


def _refuse_export(*_: Any, **__: Any) -> None:
    refuse("the script exports its model before its second optimiser step")


def _withhold(overlay: Overlay, path: Any) -> None:
    mirror = os.fsdecode(overlay.for_writing(path))
    Path(mirror).write_bytes(b"")
    overlay.withheld.add(mirror)


def _saver(save: Callable[..., None], overlay: Overlay) -> Callable[..., None]:
    def save_data_only(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        is_path = isinstance(f, str | os.PathLike)
        try:
            save(obj, overlay.for_writing(f) if is_path else f, *args, **kwargs)
        except _HoldsWeights:
            if not is_path and not (isinstance(f, io.BufferedWriter) and isinstance(f.name, str)):
                refuse("the script saves its model to a stream before its second optimiser step")
            _withhold(overlay, f if is_path else f.name)

    return save_data_only


def _loader(load: Callable[..., Any], overlay: Overlay) -> Callable[..., Any]:
    def load_lazily(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike):
            with Path(f).open("rb") as file:
                kwargs["mmap"] = zipfile.is_zipfile(file)
            f = overlay.for_reading(f)
        on_gpu: list[torch.UntypedStorage] = []

        def restore(memory: torch.UntypedStorage, saved_on: str) -> torch.UntypedStorage:
            target = map_location.get(saved_on) if isinstance(map_location, dict) else map_location
            if not callable(target) and str(saved_on if target is None else target).startswith(("cuda", "0")):
                on_gpu.append(memory)
            return memory

        loaded = load(f, "meta" if str(map_location) == "meta" else restore, *args, **kwargs)
        for memory in on_gpu:
            storage.put_on_gpu(torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory))
        return loaded

    return load_lazily


def _install_safetensors(overlay: Overlay) -> None:
    import safetensors.torch

    safe_open: Any = safetensors.safe_open

    class OpenOnHost:
        """Its native code would ask the driver for a GPU."""

        def __init__(self, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> None:
            self._file, self._device = safe_open(overlay.for_reading(filename), framework, "cpu", **kwargs), device

        def __enter__(self) -> "OpenOnHost":
            return self

        def __exit__(self, *error: Any) -> None:
            self._file.__exit__(*error)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._file, name)

        def get_tensor(self, name: str) -> Any:
            return self._placed(self._file.get_tensor(name))

        def get_tensors(self) -> dict[str, Any]:
            return {name: self.get_tensor(name) for name in self._file.offset_keys()}

        def _placed(self, tensor: Any) -> Any:
            return tensor if self._device == "cpu" else tensor.to(GPU)

    def withhold(_: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        _withhold(overlay, filename)

    for module in (safetensors, safetensors.torch):
        vars(module).update(safe_open=OpenOnHost, serialize_file=withhold, serialize=_refuse_export)
    vars(safetensors.torch).update(save_file=withhold)
