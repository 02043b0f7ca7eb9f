"""Calling models. Each provider's file encodes the prompt, decodes the reply and its usage, and classifies errors."""

from shunter.providers import anthropic, gemini, openai
from shunter.providers.base import Provider, Wire
from shunter.providers.local import LocalProvider
from shunter.providers.remote import RemoteProvider
from shunter.tasks.model import Model

WIRES: dict[str, Wire] = {"openai": openai.WIRE, "anthropic": anthropic.WIRE, "gemini": gemini.WIRE}


def provider_for(model: Model) -> Provider:
    return LocalProvider(model) if model.provider == "local" else RemoteProvider(model, WIRES[model.provider])
