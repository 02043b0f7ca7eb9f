"""Telling a text file's encoding from its bytes."""

import codecs
import re
from typing import IO

from shunter.tasks.errors import InputError
from shunter.tasks.limits import MAX_ROW_CHARS

WESTERN = "cp1252"

# UTF-32's mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CHUNK = 1 << 20
_ESCAPED = re.compile("[\udc80-\udcff]")
_HIGH = re.compile(rb"[\x80-\xff]")
# What Western text does not do: long runs of accents (Cyrillic, Greek, Chinese, Japanese), bytes
# that Windows-1252 leaves undefined, and signs or capitals inside words (Mac, DOS, Central European).
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4,}|[\x81\x8d\x8f\x90\x9d]|[a-z][\x83\x87-\x8a\x8c\x8e\x9f]"
    rb"|[A-Za-z][\x82\x84\x86\xa2-\xa7\xb3\xb9\xbe\xbf][a-z]"
)


def detect(stream: IO[bytes], name: str) -> str:
    """Read the stream and name its encoding, or refuse where a guess could garble the text."""
    chunk = stream.read(_CHUNK)
    for mark, encoding in _MARKS:
        if chunk.startswith(mark):
            return encoding
    head = chunk[:64]
    for encoding, zeros in (("utf-16-le", head[1::2]), ("utf-16-be", head[0::2])):
        if zeros.count(0) > len(zeros) / 2:
            return encoding

    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    valid = invalid = high = strange = line_bytes = 0
    # A line past the limit is refused anyway, so there is no need to see its end.
    while chunk and line_bytes <= 4 * MAX_ROW_CHARS:
        if not chunk.isascii():
            text = decoder.decode(chunk)
            escaped = len(_ESCAPED.findall(text))
            invalid += escaped
            valid += len(text) - len(text.encode("ascii", "ignore")) - escaped
            if escaped:
                high += len(_HIGH.findall(chunk))
                strange += sum(map(len, _NOT_WESTERN.findall(chunk)))
        line_bytes = 0 if b"\n" in chunk or b"\r" in chunk else line_bytes + len(chunk)
        chunk = stream.read(_CHUNK)
    invalid += len(decoder.decode(b"", final=True))

    # Legacy text is almost never valid UTF-8 by chance. Stray bytes are then reported by line.
    if valid >= invalid or (valid and strange * 10 <= high and valid * 20 >= invalid):
        return "utf-8"
    if strange * 10 > high:
        raise InputError(
            f"{name} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8, or name its encoding, "
            "as in --encoding cp1251."
        )
    return WESTERN


def undecodable(text: str) -> bool:
    """Whether text that was read with `surrogateescape` held bytes outside its encoding."""
    return not text.isascii() and _ESCAPED.search(text) is not None
