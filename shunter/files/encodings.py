"""Choosing the encoding of a text file that does not state one."""

import re

# With only a few accented words to go by, chardet ranks the 8-bit encodings almost level.
# Windows-1252 is by far the most common, so it wins when its confidence is this close to the best.
_WINDOWS_1252_MARGIN = 0.025
_MIN_CONFIDENCE = 0.01
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def detect(sample: bytes) -> str | None:
    """Return the likeliest encoding of some bytes, or None if they are binary or fit no encoding.

    UTF-8 with a few stray bytes is still UTF-8, so that only the lines with those bytes are refused.
    """
    text = sample.decode(errors="surrogateescape")
    stray = len(_ESCAPED_BYTE.findall(text))
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    mostly_utf_8 = 2 * stray <= non_ascii
    if mostly_utf_8 and b"\0" not in sample:
        return "utf-8-sig"

    import chardet

    ranked = chardet.detect_all(
        sample,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(sample),
        prefer_superset=True,
        compat_names=False,
    )
    best, confidence = ranked[0]["encoding"], ranked[0]["confidence"]
    if best is None:
        return "utf-8-sig" if mostly_utf_8 else None
    if any(each["encoding"] == "cp1252" and each["confidence"] >= confidence - _WINDOWS_1252_MARGIN for each in ranked):
        return "cp1252"
    return best if confidence >= _MIN_CONFIDENCE else None


def undecodable(text: str) -> bool:
    """Whether text that was read with `surrogateescape` held bytes outside its encoding."""
    return not text.isascii() and _ESCAPED_BYTE.search(text) is not None
