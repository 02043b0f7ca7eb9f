"""Ollama, through its OpenAI-compatible API. It takes no key, and has its own rules for naming its address."""

import contextlib
import ipaddress
import re
from dataclasses import replace
from urllib.parse import urlsplit

from shunter.providers import openai_chat

_PORT = 11434

WIRE = replace(openai_chat.WIRE, default_url=f"http://127.0.0.1:{_PORT}/v1", key_envs=(), base_url_env="OLLAMA_HOST")


def runs_in_cloud(model: str, url: str) -> bool:
    """Whether a model runs in Ollama's cloud. The server on this machine passes such a model's calls on."""
    return (
        bool(re.search(r"[:-]cloud(:latest)?$", model.strip(), re.IGNORECASE)) or urlsplit(url).hostname == "ollama.com"
    )


def base_url(host: str) -> str:
    """Return the API's URL for a value of `OLLAMA_HOST`, read as Ollama reads it. Raises `ValueError` for a bad port.

    Every part may be missing. Without a scheme the port defaults to Ollama's, and with one to the scheme's.
    """
    host = host.strip("\"' ")
    with contextlib.suppress(ValueError):
        host = f"[{ipaddress.IPv6Address(host)}]"
    parts = urlsplit(host if "://" in host else f"//{host}")
    login, at, _ = parts.netloc.rpartition("@")
    # The server reads the same variable, and to it these mean every address of this machine.
    name = {None: "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(parts.hostname) or parts.hostname or ""
    port = _PORT if parts.port is None and not parts.scheme else parts.port
    address = (f"[{name}]" if ":" in name else name) + ("" if port is None else f":{port}")
    return f"{parts.scheme or 'http'}://{login}{at}{address}{parts.path.rstrip('/').removesuffix('/v1')}/v1"
