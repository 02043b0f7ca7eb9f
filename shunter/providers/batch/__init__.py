"""The providers' batch APIs, one file each. A desk takes many calls at once, and answers within a day at half price."""

from shunter.providers.batch import anthropic, gemini, openai
from shunter.providers.batch.base import Desk
from shunter.providers.remote import RemoteProvider

_DESKS: dict[str, type[Desk]] = {
    "openai": openai.OpenAIDesk,
    "anthropic": anthropic.AnthropicDesk,
    "gemini": gemini.GeminiDesk,
}


def desk_for(provider: RemoteProvider) -> Desk:
    return _DESKS[provider.model.provider](provider)
