"""Token counts before a call. They are estimates: what is billed comes from the provider's reply."""

from collections.abc import Iterable, Sequence

from shunter.tasks.messages import Message
from shunter.tasks.text import as_text

_PER_MESSAGE = 4
_PER_IMAGE = 1200
_PER_TOOL_CALL = 20
# Some tokenizers give each digit a token, and a digit or a capital also breaks the word around it.
_TOKENS_A_CHARACTER = {b"0": 1.35, b"A": 0.9, b".": 0.85, b"a": 0.27, b" ": 0.08}
_KINDS = bytes(
    ord("0" if c.isdigit() else "A" if c.isupper() else "a" if c.islower() else " " if c == " " else ".")
    for c in map(chr, range(256))
)
_MOST_A_CALL = 32
_MOST_AN_IMAGE = 5000
_AROUND_A_TOOL_CALL = 150


def text_tokens(text: str) -> int:
    """A token for four ASCII characters, and one for a character of three bytes, such as Chinese."""
    if text.isascii():
        return (len(text) + 3) // 4
    plain = len(text.encode("ascii", "ignore"))
    other_bytes = len(text.encode("utf-8", "replace")) - plain
    return (plain + 3) // 4 + (other_bytes + 2) // 3


def message_tokens(messages: Iterable[Message]) -> int:
    return sum(_PER_MESSAGE + text_tokens(_all_text(message)) + _PER_IMAGE * message.images for message in messages)


def cautious_tokens(text: str) -> int:
    """The estimate for what we put into a window ourselves. With its margin it also covers figures and hashes."""
    kinds = text.encode("ascii", "ignore").translate(_KINDS)
    dense = sum(kinds.count(kind) * tokens for kind, tokens in _TOKENS_A_CHARACTER.items())
    return text_tokens(text) + max(0, without_margin(round(dense)) - len(kinds) // 4)


def cautious_message_tokens(messages: Iterable[Message]) -> int:
    return sum(
        _PER_MESSAGE + cautious_tokens(_all_text(m)) + _PER_IMAGE * m.images + _PER_TOOL_CALL * len(m.tool_calls)
        for m in messages
    )


def most_tokens(messages: Sequence[Message]) -> int:
    """For promises about money. No tokenizer makes more than one token of a byte."""
    return _MOST_A_CALL + sum(
        2 * _PER_MESSAGE
        + len(_all_text(message).encode(errors="surrogatepass"))
        + _MOST_AN_IMAGE * message.images
        + _AROUND_A_TOOL_CALL * len(message.tool_calls)
        for message in messages
    )


def _all_text(message: Message) -> str:
    """Signed thinking is billed as input while its loop goes on."""
    if not message.tool_calls:
        return message.text
    sealed = as_text(message.origin and message.origin.sealed)
    return " ".join((message.text, sealed, *(f"{call.name} {call.arguments}" for call in message.tool_calls)))


def head(text: str, tokens: int) -> str:
    """The start of the text that fits in so many tokens."""
    text = text[: 4 * max(0, tokens)]
    while text and (size := cautious_tokens(text)) > tokens:
        text = text[: len(text) * tokens // size]
    return text


def abridged(text: str, tokens: int) -> str:
    """The text, or its start and end with a note between them."""
    if cautious_tokens(text) <= tokens:
        return text
    start, end = head(text, (tokens - 12) * 2 // 3), head(text[::-1], (tokens - 12) // 3)[::-1]
    return f"{start}\n[{len(text) - len(start) - len(end):,} characters left out]\n{end}"


def with_margin(tokens: int) -> int:
    """For fitting a window: code and numbers take more tokens than the estimate says."""
    return tokens + tokens // 2


def without_margin(room: int) -> int:
    """The estimated tokens that are safe in so much of a window."""
    return room * 2 // 3
