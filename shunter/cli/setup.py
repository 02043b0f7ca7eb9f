"""The command that writes a first config."""

import os
from pathlib import Path

import click

from shunter.cli.terminal import OK, tell
from shunter.config.settings import DEFAULT_CONFIG
from shunter.tasks.errors import ConfigError

_CONFIG = """\
models:
  fast:
    provider: {provider}   # openai, anthropic, gemini or local
    model: {fast}
    # base_url: http://127.0.0.1:11434/v1   # for Ollama, vLLM, OpenRouter and the like
    # concurrency: 16
  strong:
    provider: {provider}
    model: {strong}
routing:
  reference: strong   # your best model: quality and savings are measured against it
  # quality: 0.95
"""


@click.command()
def init() -> int:
    """Write a config to start from, for the provider whose key is set."""
    from shunter.providers.lineup import STARTERS  # Imported late, since the providers take a while to load.

    path = Path(os.environ.get("SHUNTER_CONFIG") or DEFAULT_CONFIG)
    provider = next((name for name, (key, *_) in STARTERS.items() if os.environ.get(key)), "openai")
    key, fast, strong = STARTERS[provider]
    try:
        with path.open("x") as file:
            file.write(_CONFIG.format(provider=provider, fast=fast, strong=strong))
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    tell(f"Wrote {path}, with {fast} and {strong}. They take their key from {key}.")
    return OK


COMMANDS = (init,)
