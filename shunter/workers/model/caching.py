"""Which prefixes of a prompt to mark for a provider's cache. Writing costs extra, so only those that will recur."""

from dataclasses import replace

from shunter.tasks.prompts.prompt import SHORTEST_CACHED_TOKENS, Marks, Prompt
from shunter.tasks.prompts.tokens import message_tokens, text_tokens
from shunter.tasks.text import as_text
from shunter.workers.hydration import Hydrated

_REMEMBERED = 1024
_MISSES_BEFORE_DOUBT = 8


class Marker:
    def __init__(self) -> None:
        self._seen: dict[int, None] = {}
        self._misses = 0

    def mark(self, prompt: Prompt, hydrated: Hydrated) -> Prompt:
        # A limit on cost is reckoned at the plain price.
        if prompt.input_tokens < SHORTEST_CACHED_TOKENS or hydrated.request.constraints.max_cost is not None:
            return prompt
        goes_on = hydrated.keeps_prefix or prompt.messages[-1].role == "tool"
        own = hydrated.request.conversation or hydrated.request.loop
        shared = self._shared(prompt, len(hydrated.request.preamble), beyond_preamble=not own)
        return replace(prompt, marks=Marks(shared, whole=goes_on and not prompt.cut))

    def _shared(self, prompt: Prompt, preamble: int, *, beyond_preamble: bool) -> int | None:
        """The longest prefix that an earlier call had too. A new preamble is trusted until many have been one-offs."""
        tools = as_text([tool.to_json() for tool in prompt.tools])
        key, tokens, turns = hash(tools), text_tokens(tools), 0
        seen_before = of_preamble = None
        for place, message in enumerate(prompt.messages[: None if beyond_preamble else preamble + 1]):
            if tokens >= SHORTEST_CACHED_TOKENS and place >= preamble:
                seen_before = turns if key in self._seen else seen_before
                of_preamble = turns if place == preamble else of_preamble
                self._seen[key] = self._seen.pop(key, None)
            key = hash((key, message.role, message.parts, message.tool_calls))
            tokens, turns = tokens + message_tokens([message]), turns + (message.role != "system")
        while len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        if seen_before is not None:
            self._misses = 0
            return seen_before
        self._misses += of_preamble is not None
        return of_preamble if self._misses <= _MISSES_BEFORE_DOUBT else None
