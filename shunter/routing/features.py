"""What the router can tell about a task from its text, in a fraction of a millisecond."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from shunter.routing import signals
from shunter.tasks.messages import Message
from shunter.tasks.plans.decision import Features
from shunter.tasks.prompts.tokens import message_tokens
from shunter.tasks.request import Request

CATEGORIES = ("simple", "reasoning", "coding", "creative", "analysis", "conversation")

_ROUTING_CHARS = 3000
_SHORT_WORDS = 25
_LETTER = re.compile(r"[^\W\d_]")


def routing_text(request: Request, history: Sequence[Message] = ()) -> str:
    """What the user said, back to the last message that stands alone.

    A long text keeps its start and its end, where instructions are. The model still gets all of it.
    """
    return shortened("\n".join(_thread(request, history)))


def _thread(request: Request, history: Sequence[Message]) -> list[str]:
    said = [message.text for message in (*history, *request.messages) if message.role == "user"] or [""]
    start = len(said) - 1
    while start and follows_up(said[start]):
        start -= 1
    return said[start:]


def follows_up(text: str) -> bool:
    words = signals.Words(shortened(text))
    if words.length <= _SHORT_WORDS and (words.count(signals.FOLLOW_UP_WORDS) or signals.FOLLOWS_ON.match(text)):
        return True
    # In a language that the word lists lack, only its shortness tells.
    return len(text) <= 40 and not any(
        words.count(cues) for name, cues in signals.CATEGORY_WORDS.items() if name != "conversation"
    )


def shortened(text: str) -> str:
    half = _ROUTING_CHARS // 2
    return text if len(text) <= _ROUTING_CHARS else f"{text[:half]}\n{text[-half:]}"


def extract(request: Request, history: Sequence[Message] = (), failures: int = 0) -> Features:
    thread = _thread(request, history)
    text = shortened("\n".join(thread))
    system = "\n".join(message.text[:500] for message in request.preamble if message.role == "system")
    words = signals.Words(system, text)
    tokens = request.tokens + message_tokens((*history, *request.steps))
    turns = sum(message.role == "user" for message in (*history, *request.messages))
    languages = tuple(name for name, cues in signals.LANGUAGES.items() if words.count(cues))
    code = signals.has_code(text)
    maths = signals.has_maths(text) or words.count(signals.MATHS_WORDS) >= 2

    evidence = {category: float(words.count(cues)) for category, cues in signals.CATEGORY_WORDS.items()}
    evidence["coding"] += 2.5 * code + 1.5 * bool(languages)
    evidence["reasoning"] += (0.5 if code else 2) * maths + ("?" in text and len(signals.NUMBER.findall(text)) >= 3)
    evidence["analysis"] += 0.4 if words.length > _SHORT_WORDS else 0
    evidence["simple"] += (0.7 if words.length <= _SHORT_WORDS else 0) + bool(request.labels)
    if len(thread) > 1:
        # A "thanks, go on" is as hard as what it follows.
        evidence["conversation"] = signals.Words(shortened(thread[0])).count(signals.CATEGORY_WORDS["conversation"])
    evidence["conversation"] += 0.8 * (turns > len(thread) and words.length <= _SHORT_WORDS)
    runner_up, best = sorted(CATEGORIES, key=evidence.__getitem__)[-2:]

    steps = words.count(signals.DEPTH_WORDS) + max(0, text.count("?") - 1) + signals.list_items(text) / 3
    vague = words.count(signals.VAGUE_WORDS) + (words.length < 4) + bool(turns == 1 and signals.DANGLING.match(text))
    return Features(
        category=best,
        category_confidence=round(1 - 0.6 * 0.5 ** (evidence[best] - evidence[runner_up]), 3),
        tokens=tokens,
        code=code,
        maths=maths,
        images=sum(message.images for message in request.messages),
        languages=languages,
        scripts=_scripts(text),
        turns=turns,
        failures=failures,
        depth=round(min(1, 0.2 * steps + 0.2 * (code or maths) + min(0.3, tokens / 10_000)), 3),
        ambiguity=round(min(1, vague / 3), 3),
    )


def _scripts(text: str) -> tuple[str, ...]:
    if text.isascii():
        return ("latin",) if _LETTER.search(text) else ()
    letters = _LETTER.findall(text)
    sample = letters[:: max(1, len(letters) // 100)]
    names = Counter(unicodedata.name(letter, "unknown").split()[0].lower() for letter in sample)
    return tuple(name for name, count in names.most_common(3) if count * 10 >= len(sample))
