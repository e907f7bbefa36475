"""Keeps `fork` safe without the native library, where csrc/cpu/support/fork.cpp does so.

Our checks start GNU OpenMP's threads in calls that stock runs on one thread. A forked child would
wait for those threads for ever, so they are released just before each fork.
"""

import ctypes
import functools
import os
import sys
from pathlib import Path

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps the thread count
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags of /proc/self/stat


def release_threads_before_forks() -> None:
    """Register the release, unless this process is a fork, whose threads may be dead already."""
    status = Path("/proc/self/stat")
    if sys.platform != "linux" or not status.exists():
        return
    flags = int(status.read_bytes().rpartition(b")")[2].split()[6])
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause and not flags & _FORKED_WITHOUT_EXEC:
        os.register_at_fork(before=functools.partial(pause, _SOFT_PAUSE))
