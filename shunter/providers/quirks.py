"""Parameters that a model refuses.

Any fixed list would go out of date, so they are learned from the model's own errors, which cost nothing.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from shunter.providers.base import Fault
from shunter.tasks.messages import say
from shunter.tasks.prompts.prompt import Prompt

_REFUSES = re.compile(
    r"unsupported|not support|n't support|deprecated|not (enabled|allowed|permitted|available)"
    r"|unavailable|unrecogni[sz]ed|unknown|extra_forbidden|cannot both|may only be"
)
_BODY_PARAMETERS = ("max_tokens", "max_completion_tokens", "stream", "stream_options")
_FORMAT = "response_format"
_FORMAT_WORDS = re.compile(r"response_?format|json_?(schema|object)|output[_ ](config|format)|json mode|mime")
_TOP_P_BESIDE_TEMPERATURE = "top_p beside temperature"


def refused_by(fault: Fault, prompt: Prompt, sent: Collection[str]) -> frozenset[str]:
    """Return the parameters, out of those that were sent, that an error says the model does not accept."""
    error_text = f"{fault.parameter or ''} {fault.message}".lower()
    if prompt.format and _FORMAT_WORDS.search(error_text):
        # Often only this schema is refused, so other schemas are still sent in the provider's own field.
        return frozenset({_format_quirk(prompt)})
    if not _REFUSES.search(error_text):
        return frozenset()
    if "cannot both" in error_text and {"temperature", "top_p"} <= prompt.sampling.keys():
        return frozenset({_TOP_P_BESIDE_TEMPERATURE})
    names = [*prompt.sampling, *(name for name in _BODY_PARAMETERS if name in sent)]
    named = [fault.parameter] if fault.parameter in names else [name for name in names if _is_named(name, error_text)]
    # "Unsupported value" is about this row's value, and other rows keep theirs.
    by_value = "value" in error_text
    return frozenset(_with_value(name, prompt) if by_value and name in prompt.sampling else str(name) for name in named)


def _is_named(name: str, error_text: str) -> bool:
    pattern = rf"\b{name.replace('_', '_?')}(_?sequences)?\b"
    return bool(re.search(pattern, error_text)) or (name.endswith("_penalty") and "penalty is" in error_text)


def _with_value(name: str, prompt: Prompt) -> str:
    return f"{name}={prompt.sampling[name]!r}"


def adapt(prompt: Prompt, known: Collection[str], refused: Collection[str] = (), max_temperature: float = 2) -> Prompt:
    """Remove what the provider does not know or the model refuses, and note each change in `adjustments`."""
    notes = list(prompt.adjustments)
    sampling = {
        name: value
        for name, value in prompt.sampling.items()
        if name in known and name not in refused and _with_value(name, prompt) not in refused
    }
    if _TOP_P_BESIDE_TEMPERATURE in refused and "temperature" in sampling:
        sampling.pop("top_p", None)
    notes += [f"dropped {name}" for name in prompt.sampling if name not in sampling]
    if sampling.get("temperature", 0) > max_temperature:
        notes.append(f"lowered temperature from {sampling['temperature']:g} to {max_temperature:g}")
        sampling["temperature"] = max_temperature
    prompt = replace(prompt, sampling=sampling, adjustments=tuple(notes))
    return format_in_words(prompt) if prompt.format and _format_quirk(prompt) in refused else prompt


def format_in_words(prompt: Prompt) -> Prompt:
    """Ask for the JSON in the system prompt. The reply is checked against the schema all the same."""
    if not prompt.format:
        return prompt
    system, rest = prompt.format.instruction(), prompt.messages
    if rest[0].role == "system":
        system, rest = f"{rest[0].text}\n\n{system}", rest[1:]
    notes = (*prompt.adjustments, f"moved {_FORMAT} into the system prompt")
    return replace(prompt, messages=(say("system", system), *rest), format=None, adjustments=notes)


def _format_quirk(prompt: Prompt) -> str:
    return f"{_FORMAT} {hash(repr(prompt.format))}"
