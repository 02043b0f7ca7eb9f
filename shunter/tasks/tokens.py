"""Token counts before a call. They are estimates: what is billed comes from the provider's reply."""

from collections.abc import Iterable

from shunter.tasks.messages import Message

_PER_MESSAGE = 4
_PER_IMAGE = 1200
_MOST_A_CALL = 32
_MOST_AN_IMAGE = 5000


def text_tokens(text: str) -> int:
    """A token for four ASCII characters, and one for a character of three bytes, such as Chinese."""
    if text.isascii():
        return (len(text) + 3) // 4
    plain = len(text.encode("ascii", "ignore"))
    other_bytes = len(text.encode("utf-8", "replace")) - plain
    return (plain + 3) // 4 + (other_bytes + 2) // 3


def message_tokens(messages: Iterable[Message]) -> int:
    return sum(_PER_MESSAGE + text_tokens(message.text) + _PER_IMAGE * message.images for message in messages)


def most_tokens(messages: Iterable[Message]) -> int:
    """For promises about money. No tokenizer makes more than one token of a byte."""
    return _MOST_A_CALL + sum(
        2 * _PER_MESSAGE + len(message.text.encode(errors="surrogatepass")) + _MOST_AN_IMAGE * message.images
        for message in messages
    )


def with_margin(tokens: int) -> int:
    """For fitting a window: code and numbers take more tokens than the estimate says."""
    return tokens + tokens // 2
