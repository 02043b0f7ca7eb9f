"""The words and patterns that hint at a text's category and difficulty."""

import functools
import itertools
import re
import unicodedata

_CJK = "\u3040-\u30ff\u3400-\u9fff"
# Chinese and Japanese put no spaces around a word, so each of their characters is one.
_WORD = re.compile(rf"[{_CJK}]|[^\W{_CJK}]+(?:\+\+|#)?")
_ASCII_WORD = re.compile(r"[a-z0-9_]+(?:\+\+|#)?")


@functools.lru_cache(maxsize=128)
def split(text: str) -> tuple[str, ...]:
    if text.isascii():
        return tuple(_ASCII_WORD.findall(text.lower()))
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


class Words:
    """The words and word pairs of some texts. Cues match whole words, so "ping" is not found in "grouping"."""

    def __init__(self, *texts: str) -> None:
        words = [word for text in texts for word in split(text)]
        self.length = len(words)
        self.terms = {*words, *map(" ".join, itertools.pairwise(words))}

    def count(self, cues: frozenset[str]) -> int:
        return len(cues & self.terms)


def _cues(listed: str) -> frozenset[str]:
    return frozenset(" ".join(split(cue)) for cue in listed.split(","))


LANGUAGES = {
    "python": _cues("python, django, pandas, numpy, pytest"),
    "javascript": _cues("javascript, node js, nodejs, console log, npm"),
    "typescript": _cues("typescript"),
    "java": _cues("java, system out"),
    "c++": _cues("c++, cpp"),
    "c#": _cues("c#, csharp"),
    "go": _cues("golang, goroutine"),
    "rust": _cues("in rust, rust code, rustc, borrow checker"),
    "sql": _cues("sql, postgresql, postgres, mysql, sqlite"),
    "shell": _cues("bash, powershell, shell script"),
    "html": _cues("html, css"),
    "php": _cues("php"),
    "kotlin": _cues("kotlin"),
}

CATEGORY_WORDS = {
    "simple": _cues(
        "translate, define, spell, capital of, who wrote, who is, who was, when did, convert, classify, extract,"
        "which city, sentiment, synonym, ping, 翻译, übersetze, traduis, traduce"
    ),
    "reasoning": _cues(
        "prove, proof, solve, derive, deduce, calculate, compute, puzzle, riddle, logic, how many, how much,"
        "probability, explain why, reason, reasoning, by step, therefore, 证明, 计算, beweise, berechne"
    ),
    "coding": _cues(
        "code, function, bug, debug, refactor, implement, compile, regex, algorithm, api, endpoint, unit test,"
        "unit tests, stack trace, traceback, exception, query, 代码, 函数"
    ),
    "creative": _cues(
        "poem, story, haiku, limerick, lyrics, song, slogan, tagline, brainstorm, fiction, screenplay, joke,"
        "imagine, invent, sonnet, compose, draft, rhyme, 故事, 诗, gedicht, poème, poema"
    ),
    "analysis": _cues(
        "analyse, analyze, analysis, compare, contrast, summarise, summarize, summary, evaluate, assess,"
        "critique, pros and, trade offs, tradeoffs, trend, trends, implications, interpret, 分析, 总结, 比较"
    ),
    "conversation": _cues(
        "hello, hi, hey, thanks, thank you, good morning, good evening, are you, bye, goodbye, i feel, chat,"
        "你好, 谢谢, hallo, danke, bonjour, merci, hola, gracias"
    ),
}

MATHS_WORDS = _cues(
    "equation, integral, derivative, theorem, matrix, polynomial, probability, prime, primes, integer, integers,"
    "triangle, divisible, square root, percent, fraction, sum, prove, irrational, solve"
)
DEPTH_WORDS = _cues(
    "by step, prove, derive, why, design, architecture, trade offs, tradeoffs, optimise, optimize, in detail,"
    "edge cases, rigorous, comprehensive, justify, and then, constraints"
)
FOLLOW_UP_WORDS = _cues(
    "go on, carry on, keep going, continue, proceed, more, further, next, rest, again, elaborate, expand, finish,"
    "above, previous, earlier, it, that, this, those, these, them, same, instead, what about, how about, you said"
)
FOLLOWS_ON = re.compile(r"\W*(?:and|but|so|then|now|also|ok|okay|yes|no)\b", re.IGNORECASE)
VAGUE_WORDS = _cues("something, somehow, stuff, thing, things, maybe, whatever, etc, sort of, not sure, better")

_CODE = re.compile(
    r"```(?!json|text|\s)|^\s*(?:def \w+\(|class \w+[:({ ]*$|import [\w.]+;?$|from [\w.]+ import |#include\s*<)"
    r"|\bfunction\s*\w*\(|\b(?:const|let|var) \w+ =|\) *(?:=>|\{$)|\bSELECT\b.{1,200}\bFROM\b|^Traceback \(",
    re.MULTILINE,
)
_MATHS = re.compile(
    r"\\(?:frac|sqrt|sum|int|begin|cdot|times|pi)\b|[∑∫√≤≥≠²³]|\d ?[+*×÷^=] ?[\d(]|\b[a-z]\^|\d[a-z] [-+=] "
)
NUMBER = re.compile(r"\d+")
_LIST_ITEM = re.compile(r"\n *(?:\d+[.)]|[-*•]) ")
DANGLING = re.compile(r"\W*(?:\w+ ){0,3}(?:it|this|that)\b[\w ]{0,12}\W*$", re.IGNORECASE)

# Every match of `_CODE` or `_MATHS` contains one of these, and looking for them takes a tenth of the time.
_CODE_MARKS = ("```", "(", ")", " =", "class ", "import ", "#include", "SELECT")
_MATHS_MARKS = (*"\\∑∫√≤≥≠²³+*×÷^=", " - ")


def has_code(text: str) -> bool:
    return any(map(text.__contains__, _CODE_MARKS)) and _CODE.search(text) is not None


def has_maths(text: str) -> bool:
    return any(map(text.__contains__, _MATHS_MARKS)) and _MATHS.search(text) is not None


def list_items(text: str) -> int:
    return len(_LIST_ITEM.findall(f"\n{text}"))
