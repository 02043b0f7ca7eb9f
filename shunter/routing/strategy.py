"""Choosing how to work on a task: directly, through a team of children, or by exploring first."""

import re
from dataclasses import replace
from typing import NamedTuple, cast

from shunter.routing import strategy_phrases as words
from shunter.routing.features import follows_up, routing_text
from shunter.tasks.messages import Message
from shunter.tasks.plans.approach import Approach, Complexity, Scope, Strategy, TaskType
from shunter.tasks.request import Request

_BUILDING = ("implement", "fix", "refactor")
_LOOKING = ("review", "audit", "research")
_FENCED = re.compile(r"```.*?(?:```|$)", re.DOTALL)
_MOST_FOCUSED, _MOST_MODERATE = 3, 15
_LONG_BRIEF_WORDS = 120
_FEEDBACK_WEIGHT, _FEEDBACK_PRIOR = 0.4, 5


class Reading(NamedTuple):
    complexity: Complexity
    type: TaskType
    scope: Scope


class Record(NamedTuple):
    """Of the latest tasks with feedback: how many there were, and the sum of their scores."""

    tasks: int = 0
    score: float = 0

    @property
    def disappointment(self) -> float:
        return (self.tasks - self.score) / (self.tasks + _FEEDBACK_PRIOR)


def sensitivity_shift(explored: Record, others: Record) -> float:
    """What feedback adds to the sensitivity: bad answers without exploring raise it, and bad ones with it lower it."""
    return _FEEDBACK_WEIGHT * (others.disappointment - explored.disappointment)


def choose(
    request: Request, history: tuple[Message, ...], sensitivity: float, *, fits: bool, without_tools: bool
) -> Approach:
    """`fits` says that some model's window holds the prompt and documents, and `without_tools` that none has tools.

    Only the newest message counts: what came before it has had its answer, and must not fan out again.
    """
    said = [message for message in request.messages if message.role == "user"]
    raw = routing_text(replace(request, messages=tuple(said[-1:])))
    text = " ".join(_FENCED.sub(" this code ", raw).lower().replace("’", "'").split())
    read = _read(text, has_material=bool(request.workspace or request.documents), has_workspace=bool(request.workspace))
    technical = _is_about_software(text) or words.TECHNICAL.search(text)
    if (history or len(said) > 1) and follows_up(raw) and read.type != "fix" and not technical:
        read = Reading("simple", "other", "focused")
    need, grounds = _need_to_explore(read)
    building = read.type in _BUILDING
    if forced := request.strategy != "auto":
        strategy, why = cast(Strategy, request.strategy), "the task asked for it"
    elif not fits:
        strategy, why = "hybrid" if building and read.scope != "broad" else "rlm", "its material fits no model's window"
    elif need > 1 - sensitivity:
        strategy, why = (
            "hybrid" if building and read.complexity != "massive" and read.scope != "broad" else "rlm",
            grounds,
        )
    elif building and read.complexity != "simple":
        strategy, why = "orchestrate", f"it is {read.complexity} work that changes something"
    elif without_tools and request.workspace and read.type != "other":
        strategy, why = "rlm", "no model can use the file tools"
    else:
        strategy, why = "direct", "one model can do it alone"
    high, draft = words.HIGH_QUALITY.search(text), words.DRAFT_QUALITY.search(text)
    demanding = high or (request.constraints.min_quality or 0) >= 0.9
    return Approach(
        strategy=strategy,
        complexity=read.complexity,
        type=read.type,
        quality="high" if demanding else "draft" if draft else "normal",
        scope=read.scope,
        why=why,
        chosen=fits and not forced and not without_tools,
    )


def _need_to_explore(read: Reading) -> tuple[float, str]:
    """From 0 to 1. The default threshold is one half."""
    if read.scope == "broad" and read.type in _LOOKING:
        return 0.9, f"it is {read.type} over a broad scope"
    if read.complexity == "massive":
        return 0.85, "its complexity is massive"
    if read.scope == "broad" and read.complexity != "simple":
        return 0.8, f"it is {read.complexity} work over a broad scope"
    if read.scope == "unknown":
        return 0.7 if read.type == "research" else 0.6, "its scope is unknown until it has been explored"
    hints = (
        read.scope == "broad",
        read.scope != "focused",
        read.complexity == "complex",
        read.type in ("plan", *_LOOKING),
    )
    return 0.05 + 0.13 * min(3, sum(hints)) * (read.type != "other"), "the sensitivity is high enough for it"


def _is_about_software(text: str) -> bool:
    return any(pattern.search(text) for pattern in (words.SOFTWARE, words.FILE_NAME, words.IDENTIFIER))


def _read(text: str, *, has_material: bool, has_workspace: bool) -> Reading:
    software, (first, kind) = has_workspace or _is_about_software(text), _types(text)
    everyday = words.PROSE.search(text) and not has_workspace
    if (
        kind in _BUILDING and (everyday or not (software or words.TECHNICAL.search(text)))
    ) or not words.SUBSTANCE.search(text):
        return Reading("simple", "other", "focused")
    is_ours = words.TECHNICAL.search(text) and (kind != "research" or words.DEFINITE.search(text))
    software = software or bool(is_ours)
    scope = _scope(text, first, kind, has_workspace=has_workspace) if software or has_material else "moderate"
    if scope == "unknown" and not (software and (has_workspace or not has_material)):
        scope = "focused"  # The documents are all that there is, and they fit.
    return Reading(_complexity(text, kind, scope), kind, scope)


def _types(text: str) -> tuple[TaskType, TaskType]:
    """The first thing that is asked for, and the aim: in "find out why, and fix it", that is the fix."""
    found = [(match.start(), kind) for kind, phrases in words.TYPES.items() if (match := phrases.search(text))]
    first: TaskType = min(found, key=lambda pair: pair[0])[1] if found else "other"
    if first in _LOOKING:
        for joint, clause in re.findall(words.THEN, text):
            # "How we create, update and delete sessions" asks for no change.
            is_request = joint not in ("and", ",") or words.OWN_OBJECT.search(clause)
            for kind in cast("tuple[TaskType, ...]", _BUILDING):
                if words.TYPES[kind].match(clause) and (kind == "fix" or is_request):
                    return first, kind
    return first, first


def _scope(text: str, first: TaskType, kind: TaskType, *, has_workspace: bool) -> Scope:
    files = max([len(set(words.FILE_NAME.findall(text))), *map(int, words.FILE_COUNT.findall(text))])
    if files > _MOST_MODERATE:
        return "broad"
    narrow, broad = bool(files or words.FOCUSED.search(text)), words.BROAD.search(text)
    if broad and (not narrow or re.search(r"entire|whole|across|throughout|everywhere", broad[0])):
        return "broad"
    if narrow:
        return "focused" if files <= _MOST_FOCUSED else "moderate"
    whole = kind in ("audit", "review", "refactor") and words.THE_WHOLE.search(text)
    # "Review the repo", but not "rename the flag in the repo".
    if whole and (kind != "refactor" or not text[: whole.start()].endswith((" in ", " of ", " to ", " from "))):
        return "broad"
    if first == "research" or words.UNKNOWN.search(text) or (kind == "audit" and has_workspace):
        return "unknown"
    return "moderate"


def _complexity(text: str, kind: TaskType, scope: Scope) -> Complexity:
    designs = kind == "plan" and words.LARGE_SYSTEM.search(text)
    founds = kind in _BUILDING and words.FOUNDING.search(text)
    if scope != "focused" and (designs or founds):
        return "massive"
    if words.SIMPLE.search(text) and (scope != "broad" or kind != "implement"):
        return "simple"
    if words.COMPLEX.search(text) or text.count(" ") > _LONG_BRIEF_WORDS:
        return "complex"
    return "simple" if kind in ("other", "research") and scope not in ("broad", "unknown") else "moderate"
