"""The material cut into numbered passages, ranked for a question and packed into portions."""

import collections
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shunter.tasks.prompts.material import lines_of
from shunter.tasks.prompts.tokens import cautious_tokens, head

# Small enough for any window, and the same in every round.
_PASSAGE_TOKENS = 150
_OVERLAP_CHARS = 80
_STEM = 6
_COMMON = frozenset(
    [
        "the",
        "and",
        "for",
        "are",
        "how",
        "does",
        "did",
        "what",
        "where",
        "when",
        "which",
        "who",
        "why",
        "this",
        "that",
        "with",
        "from",
        "into",
        "have",
        "has",
        "you",
        "your",
        "our",
        "can",
        "work",
        "works",
        "all",
        "any",
        "about",
        "find",
        "tell",
        "show",
        "explain",
        "code",
        "codebase",
        "file",
        "files",
        "please",
    ]
)


class Passage(NamedTuple):
    path: str
    number: int
    text: str
    tokens: int

    @property
    def mark(self) -> tuple[str, int]:
        """By its content, so that what changes between two rounds is read again."""
        return self.path, zlib.crc32(self.text.encode(errors="replace"))


def cut(texts: Mapping[str, str]) -> list[Passage]:
    passages = []
    for path, text in texts.items():
        for number, lines in enumerate(packed(_numbered(text), _PASSAGE_TOKENS)):
            joined = "\n".join(lines)
            passages.append(Passage(path, number, joined, cautious_tokens(joined) + 1))
    return passages


def packed(lines: Iterable[str], tokens: int) -> Iterator[list[str]]:
    group, used = list[str](), 0
    for line in lines:
        size = cautious_tokens(line) + 1
        if group and used + size > tokens:
            yield group
            group, used = [], 0
        group.append(line)
        used += size
    if group:
        yield group


def pieces(line: str, tokens: int) -> Iterator[str]:
    """A long line in parts that overlap, so that no short fact is cut in two."""
    start = 0
    while True:
        yield (piece := head(line[start : start + 4 * tokens], tokens))
        if start + len(piece) >= len(line):
            return
        start += max(1, len(piece) - min(_OVERLAP_CHARS, len(piece) // 4))


def ranked(passages: Sequence[Passage], question: str) -> list[Passage]:
    """By the rare words that they share with the question. A passage lifts its neighbours, and its file a little."""
    stems = dict.fromkeys(word[:_STEM] for word in re.findall(r"[^\W_]{3,}", question.lower()) if word not in _COMMON)
    lowered, own = [f"{passage.path} {passage.text}".lower() for passage in passages], [0.0] * len(passages)
    for stem in list(stems)[-60:]:
        having = [place for place, text in enumerate(lowered) if stem in text]
        for place in having:
            own[place] += math.log(len(passages) / len(having)) ** 2
    best: dict[str, float] = collections.defaultdict(float)
    for passage, score in zip(passages, own, strict=True):
        best[passage.path] = max(best[passage.path], score)

    def score_of(place: int) -> float:
        path = passages[place].path
        near = [own[n] for n in range(max(0, place - 2), min(len(own), place + 3)) if passages[n].path == path]
        return own[place] + max(near) / 2 + best[path] / 5

    return [passages[place] for place in sorted(range(len(passages)), key=score_of, reverse=True)]


def portions(passages: Iterable[Passage], tokens: int) -> Iterator[list[Passage]]:
    portion, paths, used = list[Passage](), set[str](), 0
    for passage in passages:
        heading = cautious_tokens(passage.path) + 3
        if portion and used + passage.tokens + heading > tokens:
            yield portion
            portion, paths, used = [], set(), 0
        used += passage.tokens + heading * (passage.path not in paths)
        portion.append(passage)
        paths.add(passage.path)
    if portion:
        yield portion


def shown(portion: Sequence[Passage]) -> str:
    lines, path = [], None
    for passage in sorted(portion):
        if passage.path != path:
            lines.append(f"File: {(path := passage.path)}")
        lines.append(passage.text)
    return "\n".join(lines)


def outline(paths: Iterable[str], tokens: int) -> str:
    """The paths, or as many levels of folders as there is room for."""
    split = [path.split("/") for path in paths]
    for depth in range(min(8, max(map(len, split), default=1)), 0, -1):
        counts = collections.Counter("/".join(parts[:depth]) + "/" * (len(parts) > depth) for parts in split)
        text = "\n".join(f"{name} ({count} files)" if name.endswith("/") else name for name, count in counts.items())
        if cautious_tokens(text) <= tokens:
            break
    return head(text, tokens)


def _numbered(text: str) -> Iterator[str]:
    for number, line in enumerate(lines_of(text), 1):
        if line.strip():
            yield from (f"{number}| {piece}" for piece in pieces(line, _PASSAGE_TOKENS - 4))
