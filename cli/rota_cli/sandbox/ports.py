"""Free ports for servers that are about to start."""

import random
import socket
from collections.abc import Iterator
from contextlib import suppress


def free_ports() -> Iterator[int]:
    """They lie below Linux's range for outgoing connections, so none of those takes a port before its server does."""
    candidates = range(10_000, 32_768)
    for port in random.SystemRandom().sample(candidates, len(candidates)):
        with suppress(OSError):
            with socket.socket() as probe:
                probe.bind(("", port))
            yield port
