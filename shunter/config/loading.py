"""The config, from its file or else from `FAST_MODEL` and `REASONING_MODEL`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pydantic

from shunter.config.document import Document
from shunter.config.models import UnpricedError, complete
from shunter.config.schema import ConfigFile, ModelSection
from shunter.config.settings import DEFAULT_CONFIG
from shunter.routing.situation import DEFAULT_QUALITY, Situation
from shunter.tasks.errors import ConfigError, InputError, quoted
from shunter.tasks.messages import Message
from shunter.tasks.model import Model, find_model
from shunter.tasks.money import Usage
from shunter.tasks.request import Request
from shunter.tasks.text import digest


@dataclass(frozen=True, slots=True)
class Config:
    models: Mapping[str, Model]
    reference: str
    quality: float | None = None
    answer_field: str | None = None
    history: int = 20
    warnings: tuple[str, ...] = ()

    @property
    def fingerprint(self) -> str:
        """Equal for two configs under which a task gets the same treatment."""
        models = [(m.name, m.provider, m.upstream, m.base_url, dict(m.extra_body)) for m in self.models.values()]
        return digest(models, self.reference, self.quality, self.answer_field, self.history)

    def situation(self, request: Request, quality: float | None, history: tuple[Message, ...]) -> Situation:
        """A new task as the router sees it. `quality` is the batch's own target, if it has one."""
        target = next(target for target in (quality, self.quality, DEFAULT_QUALITY) if target is not None)
        return Situation(request, self.models, self.reference, target, history)


def load_config(path: Path | None) -> Config:
    return _from_file(Document(path)) if path else _from_environment()


def _from_file(document: Document) -> Config:
    file = document.parse(ConfigFile)
    warnings: list[str] = []
    models = {}
    for name, section in file.models.items():
        try:
            models[name] = complete(name, section, warnings)
        except UnpricedError as error:
            raise document.error(("models", name), str(error)) from None
    # Until it is told otherwise, Shunter takes the dearest model for the best; of equals, the last.
    reference = max(reversed(models.values()), key=lambda model: model.prices.cost(Usage(1000, 1000)))
    try:
        reference = find_model(models, file.routing.reference or reference.name)
    except InputError as error:
        raise document.error(("routing", "reference"), str(error)) from None
    return Config(models, reference.name, file.routing.quality, file.routing.answer, file.history, tuple(warnings))


def _from_environment() -> Config:
    warnings: list[str] = []
    models = {}
    for name, variable in (("fast", "FAST_MODEL"), ("reasoning", "REASONING_MODEL")):
        if value := os.environ.get(variable, "").strip():
            provider, _, upstream = value.partition("/")
            try:
                section = ModelSection.model_validate({"provider": provider, "model": upstream})
                models[name] = complete(name, section, warnings)
            except pydantic.ValidationError:
                raise ConfigError(
                    f"{variable} must be provider/model, where the provider is openai, anthropic, gemini "
                    f"or local, not {quoted(value)}."
                ) from None
            except UnpricedError as error:
                raise ConfigError(f"{variable}: {error} in {DEFAULT_CONFIG}.") from None
    if not models:
        raise ConfigError(
            f"No models are configured: write {DEFAULT_CONFIG} ('shunter init' starts one), or set FAST_MODEL "
            "and REASONING_MODEL, as in openai/gpt-5-mini."
        )
    return Config(models, reference=list(models)[-1], warnings=tuple(warnings))
