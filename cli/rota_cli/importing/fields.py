"""Reads a manifest field by field, so that a fault is named by its path and what was never read can be listed."""

from typing import Any, TypeVar

import msgspec

Json = dict[str, Any]
T = TypeVar("T")
_AS_IF_UNSET: tuple[object, ...] = ({}, [], False)


class Unconvertible(Exception):
    """The message says what is missing, or what has no equal in a TrainingJob."""


class Fields:
    def __init__(self, raw: Json, path: str = "") -> None:
        self.raw, self.path = raw, path
        self._read: set[str] = set()
        self._parts: dict[str, Fields] = {}

    def get(self, key: str, kind: type[T]) -> T | None:
        self._read.add(key)
        if key not in self.raw:
            return None
        try:
            return msgspec.convert(self.raw[key], kind, strict=False)
        except msgspec.ValidationError as error:
            raise Unconvertible(f"{self._at(key)}: {error}") from None

    def need(self, key: str, kind: type[T]) -> T:
        if (value := self.get(key, kind)) is None:
            raise Unconvertible(f"{self._at(key)} is missing")
        return value

    def count(self, key: str, default: int) -> int:
        value = self.get(key, int)
        if value is not None and value < 0:
            raise Unconvertible(f"{self._at(key)} is negative")
        return default if value is None else value

    def part(self, *keys: str) -> "Fields":
        """Empty where it is missing."""
        part = self._part(self.get(keys[0], Json) or {}, self._at(keys[0]))
        return part.part(*keys[1:]) if keys[1:] else part

    def parts(self, key: str) -> list["Fields"]:
        return [self._part(raw, f"{self._at(key)}[{at}]") for at, raw in enumerate(self.get(key, list[Json]) or ())]

    def skip(self, *keys: str) -> None:
        """For fields whose loss changes nothing."""
        self._read.update(keys)

    def unread(self) -> list[str]:
        own = [self._at(key) for key in self.raw if key not in self._read and self.raw[key] not in _AS_IF_UNSET]
        return own + [path for part in self._parts.values() for path in part.unread()]

    def _part(self, raw: Json, path: str) -> "Fields":
        return self._parts.setdefault(path, Fields(raw, path))

    def _at(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key
