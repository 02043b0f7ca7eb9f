"""Ctrl-C, a closed terminal and SIGTERM all stop the command in the same orderly way."""

import contextlib
import os
import signal
import threading

from shunter.cli.terminal import PAUSED

_notice = b""


def interruptible() -> None:
    """Make the first signal raise `KeyboardInterrupt`, and a further Ctrl-C exit with no clean-up."""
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
        # Under nohup, SIGHUP is already ignored, and must stay so.
        if (number := getattr(signal, name, None)) and (name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN):
            signal.signal(number, handle)


def announce_stopping() -> None:
    """From now on, a signal prints that the command waits for its calls in flight."""
    global _notice
    _notice = b"\nStopping once the calls in flight are done. Ctrl-C again gives them up.\n"


def stop_with_parent() -> None:
    """Stop this process when stdin closes, which is how a supervised worker notices that its parent has ended."""

    def wait() -> None:
        while os.read(0, 1024):
            pass
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=wait, name="parent watcher", daemon=True).start()
