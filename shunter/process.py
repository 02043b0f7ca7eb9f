"""Settings for a process that is Shunter's own, as opposed to a user's program that imports it."""

import contextlib
import ctypes
import gc
import os
import platform
import resource

# macOS refuses a higher soft limit, though it reports no hard one.
_OPEN_FILES = (65_536, 10_240)
_M_ARENA_MAX = -8


def prepare() -> None:
    # At the default, much of the start-up goes on collecting garbage that imports do not make.
    gc.set_threshold(50_000)
    # The router's matrices are tiny, and idle BLAS threads would spin on the workers' cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _limit_malloc_arenas()
    _raise_open_file_limit()


def _limit_malloc_arenas() -> None:
    """Have all threads share two heaps. By default glibc makes eight a core, and each keeps what it has freed."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def _raise_open_file_limit() -> None:
    """Each call in flight takes a socket, and the usual soft limit is 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _OPEN_FILES:
        with contextlib.suppress(ValueError, OSError):
            if 0 <= soft < wanted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
            return
