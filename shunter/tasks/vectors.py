"""Embeddings, which are kept as little-endian 32-bit floats, and how texts are packed into the calls that make them."""

import math
import struct
from collections.abc import Sequence

from shunter.tasks.model import Model
from shunter.tasks.prompts.tokens import cautious_tokens, with_margin

MOST_TEXTS = 2048
_TEXTS_A_CALL = 100  # Gemini takes no more.
_TOKENS_A_CALL = 50_000
_USUAL_WINDOW = 8192


def packed(numbers: Sequence[float]) -> bytes:
    """Raises `ValueError` unless these are the numbers of a vector."""
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError("not a vector")
    return struct.pack(f"<{len(numbers)}f", *numbers)


def numbers_of(vector: bytes) -> list[float]:
    """Return the numbers with nine digits, which are enough to give the same 32 bits back."""
    return [float(f"{number:.9g}") for (number,) in struct.iter_unpack("<f", vector)]


def most_texts(model: Model) -> int:
    return _TEXTS_A_CALL if model.provider == "gemini" else MOST_TEXTS


def into_calls(rows: Sequence[Sequence[str]], model: Model) -> list[list[int]]:
    """Group rows of texts into calls, and return each call's indexes. A row is never split.

    A row that may be too long for the model gets a call of its own, so that it cannot fail the others.
    """
    alone, shared = list[list[int]](), list[list[int]]()
    texts = tokens = 0
    room = min(_TOKENS_A_CALL, (model.tpm or math.inf) / 4)
    for index, row in enumerate(rows):
        sizes = list(map(cautious_tokens, row))
        if with_margin(max(sizes)) > (model.context_window or _USUAL_WINDOW):
            alone.append([index])
            continue
        texts, tokens = texts + len(row), tokens + sum(sizes)
        if not shared or texts > _TEXTS_A_CALL or tokens > room:
            shared.append([])
            texts, tokens = len(row), sum(sizes)
        shared[-1].append(index)
    return shared + alone
