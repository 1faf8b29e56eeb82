"""Has Linux itself deny the writes that Python can't see: those of native libraries and of programs the script starts.

This uses Landlock, which needs no privileges and for which Python has no binding. Where the kernel lacks it (before
5.19, or switched off), `files` is the only guard.
"""

import ctypes
import os
import signal
import struct
from pathlib import Path

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # system calls, the same on every architecture
ASK_VERSION = PATH_BENEATH = 1
PR_SET_PDEATHSIG, PR_SET_NO_NEW_PRIVS = 1, 38

WRITE_FILE, TRUNCATE = 1 << 1, 1 << 14
CHANGE_ENTRIES = sum(1 << bit for bit in range(4, 14))  # removing, making and moving every kind of file

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes) -> int:
    words = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def landlock_version() -> int:
    try:
        return _call("syscall", CREATE_RULESET, 0, 0, ASK_VERSION)
    except OSError:
        return 0


def write_only_under(*folders: Path) -> None:
    """For this thread and all that it starts."""
    version = landlock_version()
    if version < 2:  # the first version forbids every move between folders
        return
    rights = WRITE_FILE | CHANGE_ENTRIES | (TRUNCATE if version >= 3 else 0)
    ruleset = _call("syscall", CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in folders:
        descriptor = os.open(folder, os.O_PATH)
        _call("syscall", ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    _call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def die_with_parent() -> None:
    _call("prctl", PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
