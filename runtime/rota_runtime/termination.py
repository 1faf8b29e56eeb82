"""The line in the container's termination message that tells the operator that this pod did not train alone.

A short run may end before its progress is ever read. Kubernetes reports the message on success too.
"""

from contextlib import suppress
from pathlib import Path

from rota_runtime import environment

JOINED = "rota: joined\n"


def note_joined() -> None:
    """At once, because a script can end in ways that run no exit handler."""
    if path := environment.text("ROTA_TERMINATION_FILE"):
        with suppress(OSError), Path(path).open("a") as message:
            message.write(JOINED)


def note_crash() -> None:
    """Kubernetes puts the log's last lines in a failed container's message only if that is empty."""
    if path := environment.text("ROTA_TERMINATION_FILE"):
        with suppress(OSError):
            Path(path).write_bytes(Path(path).read_bytes().replace(JOINED.encode(), b""))
