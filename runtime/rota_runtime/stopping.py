"""Stop signals. They only set a flag: the workers then agree on the step at which to save and exit."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_displaced: dict[int, Any] = {}
"""The script's own handlers, while the signals are caught."""


class StopSignal:
    def __init__(self) -> None:
        self._received_at: float | None = None

    @property
    def received(self) -> bool:
        return self._received_at is not None

    @property
    def age_seconds(self) -> float:
        return 0.0 if self._received_at is None else time.monotonic() - self._received_at

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Catch SIGTERM and Ctrl-C. A second Ctrl-C interrupts at once."""
        _displaced.update({number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)})
        exiting = False
        try:
            yield
        except SystemExit:
            exiting = True  # A late signal must not cut the exit short.
            raise
        finally:
            if not exiting:
                _restore_handlers()

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if not self.received:
            self._received_at = time.monotonic()
        elif number == signal.SIGINT:
            raise KeyboardInterrupt


def leave_process_group(_worker: int = 0) -> None:
    """torchrun signals the whole group, and a DataLoader's worker that died of it would crash the last save."""
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)


def _restore_handlers() -> None:
    while _displaced:
        signal.signal(*_displaced.popitem())


def _shield_child() -> None:
    """Covers the script's own loaders too, such as one for evaluation."""
    if _displaced:
        leave_process_group()
        _restore_handlers()


os.register_at_fork(after_in_child=_shield_child)
