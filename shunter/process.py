"""Tuning for a process that Shunter owns, as opposed to a user's program that imports it."""

import contextlib
import ctypes
import gc
import os
import platform
import resource

# The limits to try, in order. macOS refuses a soft limit above the second, though it reports no hard limit.
_OPEN_FILES = (65_536, 10_240)
_M_ARENA_MAX = -8


def prepare() -> None:
    # At the default threshold, much of the start-up goes on garbage collections that find nothing.
    gc.set_threshold(50_000)
    # The router's matrices are tiny, and idle BLAS threads would spin on the workers' cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _limit_malloc_arenas()
    _raise_open_file_limit()


def _limit_malloc_arenas() -> None:
    """Have all threads share two heaps. By default glibc makes eight per core, and each keeps what it has freed."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def _raise_open_file_limit() -> None:
    """Allow more open files. Each call in flight takes a socket, and the usual soft limit is 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
            return
