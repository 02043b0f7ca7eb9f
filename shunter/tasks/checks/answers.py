"""Reading the answer out of a reply. Checks, scores and comparisons all read it here.

A reply that offers two different answers has none, unless it calls the last one final.
"""

import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from shunter.tasks.errors import InputError
from shunter.tasks.limits import check_nesting
from shunter.tasks.text import Json, as_text

LABEL_FIELD = "label"
"""The field that holds the label, when labels are enforced through a JSON schema."""
LABELS_FIELD = "labels"
"""The same for several labels."""
NO_LABEL = "none"

_LEAD_IN = re.compile(r"(?:(?:\w+[!,] )?[^.!?:\n]{0,80}:)?\s*(?:```\w*\s*```\s*)?")
_SHORT_LABEL = 3
_LIST_LEAD_IN = re.compile(r"^\W*(labels?|tags?|answer|categories)\W*:\**", re.IGNORECASE)
_SEPARATOR = re.compile("([,;|])")
_DECODER = json.JSONDecoder(parse_constant=int)  # int refuses NaN, which JSON lacks.
_FENCE = re.compile(r"```(?:[\w+-]*[ \t]*\n)?(.*?)```", re.DOTALL)
_JSON_START = re.compile(r'(?P<fence>```(?:[\w+-]*[ \t]*\n)?\s*)|(?=(?:\[\s*)?\{\s*")')
_FENCE_END = re.compile(r"\s*```")
_NUMBER = re.compile(r"[-+]?(([0-9]+|[0-9]{1,3}(,[0-9]{3})+)(\.[0-9]+)?|\.[0-9]+)")
_WRAPPING = " \"'`*“”‘’"
_MARKDOWN = re.compile(r"^\s*(?:#{1,6}|[->])\s+|(?<!\w)_{1,2}(?=\w)|(?<=[^\W_])_{1,2}(?!\w)")
_FINAL = re.compile(r"\bfinal\b", re.IGNORECASE)
_NAMES_THE_ANSWER = re.compile(r"\b(answer|label|output|result|verdict|category|class(ification)?)\b", re.IGNORECASE)
_NEGATES = re.compile(
    r"\b(not|no|never|neither|nor|except|unlike(ly)?|wrong|incorrect|rejected|ruled|draft|example)\b|n['’]t\b", re.I
)
_CORRECTS = re.compile(
    r"(^|[.!?\n])\W{0,8}((but )?wait\b|hmm|actually\b|correction\b|on (second thought|reflection)|no[,.])"
    r"|\bfinal answer\W*(:|is\b)",
    re.IGNORECASE,
)
_CLAUSE_END = re.compile(r"[.!?,;]\s|\n")


class _Candidate(NamedTuple):
    """Something in a reply that may be its answer."""

    text: str
    value: Json
    lead_in: str
    """The words just before it."""
    end: int


def is_json(text: str) -> bool:
    try:
        check_nesting(_DECODER.decode(text))
    except (ValueError, RecursionError, InputError):
        return False
    return True


def json_text(reply: str, *, cut_off: bool = False) -> str | None:
    """Return the JSON text in a reply, or None. Models often wrap it in a code fence or a sentence.

    A reply that was cut off must be nothing but JSON, since anything else may be a draft.
    """
    if is_json(reply):
        return reply.strip()
    if cut_off:
        fenced = _FENCE.fullmatch(reply.strip())
        return fenced[1].strip() if fenced and is_json(fenced[1]) else None
    try:
        chosen = _choose(list(_json_candidates(reply)), reply)
    except (ValueError, RecursionError):
        return None
    return chosen.text if chosen and is_json(chosen.text) else None


def json_value(reply: str) -> Json:
    text = json_text(reply)
    return None if text is None else json.loads(text)


def label_of(reply: str, labels: Sequence[str], *, cut_off: bool = False) -> str | None:
    """Return the label that the reply gives on a line of its own, perhaps after a lead-in such as "Label:".

    A label inside a sentence does not count, since "not positive" contains "positive".
    """
    by_form = {normalised(label): label for label in labels}
    if (label := by_form.get(form := normalised(reply))) is not None:
        may_go_on = cut_off and any(other != form and other.startswith(form) for other in by_form)
        return None if may_go_on else label
    if LABEL_FIELD in reply and (found := json_text(reply, cut_off=cut_off)):
        value = json.loads(found)
        if isinstance(value, dict) and LABEL_FIELD in value:
            label = by_form.get(normalised(as_text(value[LABEL_FIELD])))
            return None if _names_another(reply.rpartition(found)[2], label, labels) else label
    candidates = list(_label_candidates(reply, by_form))
    if not (chosen := _choose(candidates, reply)) or _names_another(reply[chosen.end :], chosen.text, labels):
        return None
    on_first_line = "\n" not in reply[: candidates[0].end].strip()
    if cut_off:
        return chosen.text if on_first_line and "\n" in reply[candidates[0].end :] else None
    if on_first_line or _NAMES_THE_ANSWER.search(chosen.lead_in):
        return chosen.text
    # Further down, a label may be only an alternative to one that the text has already named.
    return None if _names_another(reply, chosen.text, labels) else chosen.text


def _names_another(text: str, chosen: str | None, labels: Sequence[str]) -> bool:
    """Whether the text names a label other than the chosen one, without "not" before it."""
    words = text.casefold()
    for label in labels:
        # A label as short as "a" or "no" is also an ordinary word, so it counts only at the end of a phrase.
        after = r"(?!\w)" if len(label) > _SHORT_LABEL else r"(?! *\w)"
        if label != chosen and re.search(rf"(?<!\w)(?<!not )(?<!n't ){re.escape(label.casefold())}{after}", words):
            return True
    return False


def labels_of(reply: str, labels: Sequence[str], *, cut_off: bool = False) -> list[str] | None:
    """Return the labels that a reply lists, in the order of `labels`. Return None if it lists anything else."""
    by_form = {normalised(label): label for label in labels}
    value = json.loads(found) if (found := json_text(reply, cut_off=cut_off)) else None
    listed = value.get(LABELS_FIELD) if isinstance(value, dict) else value
    if isinstance(listed, list):
        forms = [normalised(as_text(item)) for item in listed]
    elif cut_off:
        return None
    elif normalised(reply) in by_form:
        forms = [normalised(reply)]
    else:
        forms = list(_listed_forms(_LIST_LEAD_IN.sub("", reply).strip().strip("[]"), by_form))
        if not forms:
            return None
        if forms == [NO_LABEL] and NO_LABEL not in by_form:
            return []
    if not set(forms) <= by_form.keys():
        return None
    return [label for form, label in by_form.items() if form in forms]


def _listed_forms(text: str, known: Collection[str]) -> Iterator[str]:
    """Yield the normalised items of a list. Items that together are a known label, such as "a, b", stay together."""
    longest = max(len(_SEPARATOR.split(form)) for form in known)
    for line in text.splitlines():
        pieces, start = _SEPARATOR.split(line), 0  # Every second piece is a separator.
        while start < len(pieces):
            for end in range(min(start + longest, len(pieces)), start, -2):
                if (form := normalised(_MARKDOWN.sub("", "".join(pieces[start:end])))) in known:
                    break
            if form:
                yield form
            start = end + 1


def json_or_text(reply: str, *, wants_json: bool) -> Json:
    """Return a reply's JSON object or list, or else its text. Unless JSON is wanted, it must be most of the reply."""
    found = json_text(reply) if "{" in reply or reply.lstrip()[:1] in "[`" else None
    around = found and reply.replace(found, "", 1)
    value = (
        json.loads(found)
        if found and (wants_json or len(found) >= len(around or "") or _LEAD_IN.fullmatch(around or ""))
        else None
    )
    return value if isinstance(value, dict | list) else reply


def normalised(answer: str) -> str:
    """Remove differences of case, spacing, quoting, a final full stop and number format from an answer."""
    fenced = _FENCE.fullmatch(answer.strip())
    text = " ".join(unicodedata.normalize("NFKC", fenced[1] if fenced else answer).casefold().split())
    text = text.lstrip(_WRAPPING).rstrip(_WRAPPING + ".!。") or text
    if _NUMBER.fullmatch(signed := text.replace("\N{MINUS SIGN}", "-")):
        number = f"{Decimal(signed.replace(',', '')):f}"
        return number.rstrip("0").rstrip(".") if "." in number else number
    return text


def _choose(candidates: Sequence[_Candidate], reply: str) -> _Candidate | None:
    """Return the last candidate if it is called final or all of them agree, unless the reply then takes it back."""
    if not candidates or _CORRECTS.search(reply[candidates[-1].end :]):
        return None
    last = candidates[-1]
    if _NEGATES.search(_CLAUSE_END.split(last.lead_in)[-1]):
        return None
    return last if _FINAL.search(last.lead_in) or all(each.value == last.value for each in candidates) else None


def _json_candidates(reply: str) -> Iterator[_Candidate]:
    """Yield each fenced JSON value, and each object outside a fence. Raises `ValueError` at a broken object."""
    position = last_end = 0
    while found := _JSON_START.search(reply, position):
        start = position = found.end()
        try:
            value, end = _DECODER.raw_decode(reply, start)
        except ValueError:
            if found["fence"] and reply[start : start + 1] not in ("{", "["):
                continue
            raise
        closed = _FENCE_END.match(reply, end) if found["fence"] else None
        if closed or isinstance(value, dict | list):
            last_sentence = _CLAUSE_END.split(reply[last_end : found.start()].rstrip())[-1]
            position = last_end = closed.end() if closed else end
            yield _Candidate(reply[start:end], value, last_sentence, last_end)


def _label_candidates(reply: str, by_form: dict[str, str]) -> Iterator[_Candidate]:
    heading = ""
    for line in (line for line in re.finditer(r"[^\n]+", reply) if line[0].strip()):
        before, _, after = line[0].partition(":")
        for lead_in, text in ((heading, line[0]), (before, after)):
            label = by_form.get(normalised(text)) or by_form.get(normalised(_MARKDOWN.sub("", text)))
            if label is not None:
                yield _Candidate(label, label, lead_in, line.end())
                break
        heading = before if ":" in line[0] and not after.strip(_WRAPPING + "\r") else ""
