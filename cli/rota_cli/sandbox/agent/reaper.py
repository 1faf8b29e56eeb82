"""Runs one container's command, and does what its PID namespace would: when the command ends, so does all it started.

SIGTERM goes on to the command. The end of standard input kills it, so it can't outlive the node agent either.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # torchrun's workers lead sessions of their own.
    early: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: early.append(number))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"exec: {command[0]}: {error.strerror}")
        return 128
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    if early:
        child.terminate()
    threading.Thread(target=_kill_on_end_of_input, args=[child], daemon=True).start()
    code = child.wait()
    while orphans := psutil.Process().children():
        for orphan in orphans:
            with suppress(psutil.NoSuchProcess):
                orphan.kill()
                orphan.wait()
    return code if code >= 0 else 128 - code


def _kill_on_end_of_input(child: "subprocess.Popen[bytes]") -> None:
    os.read(0, 1)
    child.kill()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
