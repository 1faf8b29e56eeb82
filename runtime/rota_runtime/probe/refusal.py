"""Ends the run from wherever the probe finds that it can't go on.

`refuse` raises nothing, because a script could catch one, and its `finally` blocks often save a checkpoint.
"""

from collections.abc import Callable
from typing import NoReturn


class CannotProbe(Exception):
    """The reason why a script has no result."""


_handlers: list[Callable[[str], NoReturn]] = []


def on_refusal(handler: Callable[[str], NoReturn]) -> None:
    _handlers.append(handler)


def refuse(reason: str) -> NoReturn:
    _handlers[-1](reason)
