"""A call on its way through a model's worker."""

from collections.abc import Mapping
from dataclasses import dataclass

from shunter.providers.base import Fault
from shunter.providers.limits import Allowance
from shunter.storage.ledger import Settlement
from shunter.storage.queues import Task
from shunter.storage.steps import Slot
from shunter.tasks.money import Usage
from shunter.tasks.outcome import Verdict
from shunter.tasks.plan import Step
from shunter.tasks.prompt import Prompt
from shunter.tasks.request import Request
from shunter.tasks.tools import ToolCall


@dataclass(frozen=True, slots=True)
class Call:
    """Its task is claimed, and its row in the ledger is committed."""

    task: Task
    step: Step
    request: Request
    prompt: Prompt
    row: int
    started: float
    """On the database's clock."""
    expected_output: float
    hidden_input: int
    probe: bool
    """Whether the model is down, so that a failure says nothing about the task."""
    ping: bool
    """Whether it is a probe with a prompt of our own in place of the task's."""
    squeezed: bool
    """Whether its output is capped at what is left of a budget."""

    @property
    def streams(self) -> bool:
        """Only a reply that is sure to be the answer, unless it turns out bad, is shown as it is written."""
        request, plan = self.request, self.task.plan
        checked = request.labels or request.regex or request.check or request.granted or self.squeezed
        if not request.stream or checked or not plan:
            return False
        return self.step.model == plan.top or (self.step.model == plan.certain and not request.format)

    @property
    def timeout_s(self) -> float:
        return self.prompt.timeout_s


@dataclass(frozen=True, slots=True)
class ToolRun:
    """Its task is claimed, for the tools that its last reply called."""

    task: Task
    waiting: Mapping[Slot, ToolCall]
    timeout_s: float


@dataclass(frozen=True, slots=True)
class Report:
    """How a call ended."""

    call: Call
    end: Verdict | Fault
    settlement: Settlement
    allowance: Allowance

    @property
    def fault(self) -> Fault | None:
        return self.end if isinstance(self.end, Fault) else None

    @property
    def usage(self) -> Usage:
        return self.settlement.usage or Usage()
