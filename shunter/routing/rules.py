"""The operator's routing rules, which apply before anything that is learned."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shunter.routing.signals import split
from shunter.tasks.errors import quoted
from shunter.tasks.messages import Message
from shunter.tasks.plans.decision import Features

COMPLEXITY_PHRASES = ("step by step", "in detail", "pros and cons", "trade-off", "prove that", "explain why")


def normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class Keywords(NamedTuple):
    route: str
    keywords: tuple[str, ...]
    whole_words: bool = False


class Band(NamedTuple):
    """A rule that sends a task to `route` when some measure of it reaches `limit`."""

    route: str
    limit: int = 0


class Match(NamedTuple):
    route: str
    why: str


@dataclass(frozen=True, slots=True)
class Rules:
    long_input: Band | None = None
    keywords: tuple[Keywords, ...] = ()
    short_input: Band | None = None
    has_media: Band | None = None
    many_messages: Band | None = None
    many_questions: Band | None = None
    complexity: Keywords | None = None
    scripts: tuple[tuple[str, str], ...] = ()

    def match(self, preamble: Sequence[Message], messages: Sequence[Message], features: Features) -> Match | None:
        """Return the first rule that matches. Keywords may guard secrets, so they are sought in all that is sent."""
        text = "\n".join(message.text for message in messages if message.role == "user")
        if self.long_input and len(text) >= self.long_input.limit:
            return Match(self.long_input.route, f"it has {self.long_input.limit:,} characters or more")
        normal_text = normalised("\n".join(_all_texts(preamble, messages))) if self.keywords else ""
        for rule in self.keywords:
            if found := _find_keyword(rule, normal_text):
                return Match(rule.route, f"it has the keyword {quoted(found)}")
        if self.short_input and len(text) <= self.short_input.limit and not features.images:
            return Match(self.short_input.route, f"it has at most {self.short_input.limit:,} characters")
        if self.has_media and features.images:
            return Match(self.has_media.route, "it has an image")
        if self.many_messages and len(messages) >= self.many_messages.limit:
            return Match(self.many_messages.route, f"it has {len(messages)} messages")
        if self.many_questions and len(re.findall("[?？؟]+", text)) >= self.many_questions.limit:
            return Match(self.many_questions.route, "it asks several questions")
        if self.complexity and (found := _find_keyword(self.complexity, normalised(text))):
            return Match(self.complexity.route, f"it says {quoted(found)}")
        for script, route in self.scripts:
            if features.scripts[:1] == (script,):
                return Match(route, f"it is written in the {script} script")
        return None


def _all_texts(preamble: Sequence[Message], messages: Sequence[Message]) -> Iterator[str]:
    for message in (*preamble, *messages):
        yield from (message.text, *(call.arguments for call in message.tool_calls))


def _find_keyword(rule: Keywords, normal_text: str) -> str | None:
    for keyword in rule.keywords:
        if normalised(keyword) in normal_text and (
            not rule.whole_words or f" {' '.join(split(keyword))} " in f" {' '.join(split.__wrapped__(normal_text))} "
        ):
            return keyword
    return None
