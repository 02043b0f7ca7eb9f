"""Where a webhook may go."""

import re
from collections.abc import Collection

from shunter.tasks.errors import InputError, quoted

HOST = r"(?:[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?|\[[0-9a-f:]{2,45}\])"

# So narrow that no two parsers can disagree about the host.
_URL = re.compile(rf"(https?)://({HOST})(?::([0-9]{{1,5}}))?(?:[/?][!$-\[\]-~]{{0,2000}})?", re.IGNORECASE | re.ASCII)


def checked_webhook(url: object, hosts: Collection[str]) -> str:
    """`hosts` are in lower case. One with a port allows only that port."""
    found = _URL.fullmatch(url) if isinstance(url, str) else None
    if not found or not 0 < int(found[3] or 1) < 65536:
        raise InputError(f"'webhook' must be a plain http(s) address with no login, not {quoted(url)}.")
    host, port = found[2].lower(), int(found[3] or (443 if found[1].lower() == "https" else 80))
    if host not in hosts and f"{host}:{port}" not in hosts:
        raise InputError(f"A webhook may not go to {host}:{port}, which is not in the config's webhooks.hosts.")
    return found[0]
