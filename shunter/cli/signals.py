"""Ctrl-C, a closed terminal and SIGTERM all stop the command in the same orderly way."""

import contextlib
import os
import signal
import threading

from shunter.cli.terminal import PAUSED

_notice = b""


def interruptible() -> None:
    """The first signal raises `KeyboardInterrupt`. Only a further Ctrl-C cuts the clean-up short."""
    stopping = False

    def handle(number: int, _frame: object) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            with contextlib.suppress(OSError):
                os.write(2, _notice)
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            os._exit(PAUSED)

    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        # A hang-up that is already ignored means nohup.
        if (number := getattr(signal, name, None)) and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):
            signal.signal(number, handle)


def announce_stopping() -> None:
    """From now on a stop can take a while, so it says why."""
    global _notice
    _notice = b"\nStopping once the calls in flight are done. Ctrl-C again gives them up.\n"


def stop_with_parent() -> None:
    def wait() -> None:
        while os.read(0, 1024):
            pass
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=wait, name="lifeline", daemon=True).start()
