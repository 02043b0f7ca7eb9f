"""What all commands share: exit statuses, output, and the way in."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from shunter.tasks.errors import ConfigError
from shunter.tasks.text import Json, printable

if TYPE_CHECKING:
    from shunter.deployment import Deployment

OK, SOME_FAILED, BAD_USAGE, PAUSED = range(4)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def deployment(log_level: str = "warning") -> "Deployment":
    from shunter import logs, tracing
    from shunter.config.settings import Settings
    from shunter.deployment import Deployment

    level = os.environ.get("SHUNTER_LOG", "").strip().lower() or log_level
    if level not in ("debug", "info", "warning", "error"):
        raise ConfigError("SHUNTER_LOG must be debug, info, warning or error.")
    logs.configure(level)
    tracing.configure()
    return Deployment(Settings.resolve())


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "replace").decode(encoding))


def show_json(value: Json) -> None:
    print(json.dumps(value))


def tell(text: str) -> None:
    """Say something to the person, who may have gone: a dead terminal is no reason to fail."""
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


def table(rows: Iterable[Sequence[str]], indent: str = "") -> str:
    lines = list(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
