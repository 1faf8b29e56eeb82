"""Stop signals. They only set a flag: the workers then agree on the step at which to save and exit."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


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
        owner = os.getpid()

        def note(number: int, _frame: FrameType | None) -> None:
            if os.getpid() != owner:  # A forked child, such as a pool's worker, must stay killable.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            elif not self.received:
                self._received_at = time.monotonic()
            elif number == signal.SIGINT:
                raise KeyboardInterrupt

        previous = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            # Once stopping, a repeated signal must not cut the exit short.
            if not self.received and threading.current_thread() is threading.main_thread():
                for number, handler in previous.items():
                    signal.signal(number, handler)
