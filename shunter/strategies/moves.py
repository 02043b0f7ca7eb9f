"""What a strategy is given, and what it may decide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from shunter.tasks.messages import Image, Message, say
from shunter.tasks.outcome import Failure
from shunter.tasks.plans.approach import Approach, Child, Subtask
from shunter.tasks.prompts.material import SHORT_PROMPT_TOKENS, Survey, prompt_of
from shunter.tasks.prompts.tokens import abridged, cautious_message_tokens, cautious_tokens, without_margin
from shunter.tasks.request import Request
from shunter.tasks.tools import FILE_TOOLS

_LONGEST_NOTES = 4096
# A child's instruction, the definitions of the file tools, and the labels between its parts.
_OVERHEAD_TOKENS = 480


class Assignment(NamedTuple):
    subtask: Subtask
    request: Request


class Finish(NamedTuple):
    """A child's reply is the task's."""

    child: Child
    caveat: str | None = None


Move: TypeAlias = Sequence[Assignment] | Finish | Failure


class Room(NamedTuple):
    """How a child's window is shared out, in estimated tokens."""

    window: int

    @property
    def output(self) -> int:
        return min(_LONGEST_NOTES, self.window // 4)

    @property
    def text(self) -> int:
        return max(300, without_margin(self.window - self.output) - _OVERHEAD_TOKENS)


@dataclass(frozen=True, slots=True)
class Brief:
    request: Request
    history: tuple[Message, ...]
    approach: Approach
    survey: Callable[[], Survey]
    children: Sequence[Child]
    children_left: int
    may_nest: bool
    repair_rounds: int
    small: Room
    """Of the models that easy errands go to."""
    large: Room
    """Of the best model."""
    can_use_tools: bool
    round: int
    """The number of the next one."""
    affordable_bytes: float
    """Of input, for the child that answers, under the task's limit on cost."""

    @property
    def latest(self) -> list[Child]:
        return [child for child in self.children if child.subtask.round == self.round - 1]

    def of(self, *roles: str) -> list[Child]:
        return [child for child in self.children if child.subtask.role in roles]

    def task(self, room: Room) -> str:
        """The task in words, with what was said before it, in a third of the room at most."""
        limit = max(SHORT_PROMPT_TOKENS, room.text // 3)
        prompt = abridged(prompt_of(self.request), limit)
        said = "\n".join(f"{message.role}: {abridged(message.text, 400)}" for message in self.history[-6:])
        spare = limit - cautious_tokens(prompt)
        return tagged(conversation=abridged(said, spare) if spare > 50 else "", task=prompt)

    def holds_prompt(self, room: Room) -> bool:
        return cautious_tokens(prompt_of(self.request)) <= max(SHORT_PROMPT_TOKENS, room.text // 3)

    def left_beside_task(self, room: Room) -> int:
        return room.text - cautious_tokens(self.task(room))

    def left_for_answering(self, *, whatever_it_costs: bool = False) -> int:
        """The child that answers also has the user's system prompt, schema, tools and output limit."""
        own = replace(self.request.without_files(), messages=()).tokens + 1200 * len(self._images())
        longer = max(0, min(self.request.max_tokens or 0, self.large.window // 2) - self.large.output)
        fits = self.left_beside_task(self.large) - own - without_margin(longer)
        paid_for = self.affordable_bytes / 4 - own - cautious_tokens(self.task(self.large)) - _OVERHEAD_TOKENS
        return max(100, int(fits if whatever_it_costs else min(fits, paid_for)))

    def helper(
        self, subtask: Subtask, instruction: str, text: str, *, share: float, tools: Sequence[str] = ()
    ) -> Assignment:
        """A child whose reply is for other children. It may start until the tree has spent `share` of its money."""
        limits = self.request.constraints
        request = Request(
            messages=(say("user", text),),
            preamble=(say("system", instruction),),
            model=self.approach.route,
            max_tokens=(self.large if subtask.hard else self.small).output,
            constraints=replace(limits, max_cost=limits.max_cost and int(limits.max_cost * share)),
            granted=tuple(tools),
            max_steps=self.request.max_steps,
        )
        return Assignment(subtask, request)

    def answering(self, subtask: Subtask, instruction: str, text: str, tools: Sequence[str]) -> Assignment:
        """A child whose reply may be the task's, and so is held to the task's format and checks."""
        system = [message.text for message in self.request.preamble if message.role == "system"]
        examples = [message for message in self.request.preamble if message.role != "system"]
        request = replace(
            self.request,
            messages=(Message("user", (text, *self._images())),),
            preamble=(say("system", "\n\n".join([instruction, *system])), *examples),
            model=self.approach.route,
            conversation=None,
            tools=(),
            granted=tuple(tools),
            tool_choice=None,
            workspace=None,
            documents={},
            strategy=None,
            stream=False,
        )
        return Assignment(subtask, request)

    @property
    def file_tools(self) -> tuple[str, ...]:
        readable = self.request.workspace or self.request.documents
        return FILE_TOOLS if self.can_use_tools and (readable or not self.holds_prompt(self.small)) else ()

    @property
    def own_tools(self) -> tuple[str, ...]:
        """The operator's, as granted to the task."""
        return self.request.without_files().granted

    def _images(self) -> list[Image]:
        return [part for message in self.request.messages for part in message.parts if isinstance(part, Image)]


def tagged(**parts: str) -> str:
    return "\n\n".join(f"<{name}>\n{text}\n</{name}>" for name, text in parts.items() if text)


def shared_out(tokens: int, **parts: str) -> str:
    """The parts in so many tokens. Short ones stay whole, and long ones share the rest."""
    fitted = dict(parts)
    for done, name in enumerate(sorted(parts, key=lambda name: len(parts[name]))):
        fitted[name] = abridged(parts[name], max(40, tokens // (len(parts) - done)))
        tokens -= cautious_message_tokens([say("user", fitted[name])])
    return tagged(**fitted)


def failure_of(child: Child) -> Failure:
    assert child.failure
    return Failure(
        child.failure.code, f"Its {child.subtask.role}, {child.task}, got no answer. {child.failure.message}"
    )
