"""A client for each provider's batch API, which takes many calls at once and answers within a day at half price."""

from shunter.providers.batch import anthropic, gemini, openai
from shunter.providers.batch.base import BatchClient
from shunter.providers.remote import RemoteProvider

_CLIENTS: dict[str, type[BatchClient]] = {
    "openai": openai.OpenAIBatchClient,
    "anthropic": anthropic.AnthropicBatchClient,
    "gemini": gemini.GeminiBatchClient,
}


def batch_client_for(provider: RemoteProvider) -> BatchClient:
    return _CLIENTS[provider.model.provider](provider)
